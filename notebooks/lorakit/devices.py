"""What a recipe's `device` is on this machine, and the precision and attention that it has."""

import os
import subprocess
from importlib.metadata import version
from typing import NamedTuple

from .errors import InputError
from .imports import whole_imports
from .recipe import Recipe

# A generation is the first part of an NVIDIA card's compute capability.
T4_GENERATION = 7
BFLOAT16_GENERATION = 8  # older cards only emulate it
FLASH_GENERATIONS = (8, 9)  # TRL's FlashAttention-3 is built for Ampere and Ada, and for Hopper

_OLDEST_DRIVER = {"12": 525, "13": 580}  # by the version of CUDA that torch was built with
_OLDER_BUILD = "install torch's build for CUDA 12.6, as pytorch.org/get-started shows"


class Card(NamedTuple):
    """A GPU of this machine, or the CPU in its place."""

    name: str
    gb: float
    gpus: int = 1
    generation: int = 0  # of an NVIDIA card

    @property
    def engine_dtype(self) -> str:
        """Never float16: nothing would notice its overflow there."""
        return "bfloat16" if self.generation >= BFLOAT16_GENERATION else "float32"

    def trainer_dtype(self, recipe: Recipe) -> str:
        """Of the matrix products. The weights and the adapter are always float32."""
        if self.generation == T4_GENERATION and recipe.trl.get("fp16", True):
            return "float16"
        return self.engine_dtype

    def attention(self, recipe: Recipe) -> str:
        """The trainer's kernel. Empty for TRL's own FlashAttention-3, which is fetched from the Hub."""
        if recipe.attention:
            return recipe.attention
        needs_a_mask = recipe.share_prompts
        return "" if self.generation in FLASH_GENERATIONS and not needs_a_mask else "sdpa"


@whole_imports()
def find_card(device: str) -> Card | None:
    """None if there is no such card that torch can use. Takes none of the card's memory."""
    if device == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Card("this machine", memory / 1e9)
    import torch

    if device == "cuda" and torch.cuda.is_available() and not _card_is_too_old():
        first = torch.cuda.get_device_properties(0)
        return Card(f"the {first.name}", first.total_memory / 1e9, torch.cuda.device_count(), first.major)
    if device == "mps" and torch.backends.mps.is_available():
        return Card("this Mac's GPU", torch.mps.recommended_max_memory() / 1e9)
    return None


def require_card(device: str) -> Card:
    if card := find_card(device):
        return card
    raise InputError(why_missing(device))


def why_missing(device: str) -> str:
    """The cause and the cure, for a device that `find_card` does not find."""
    start = f"device={device}, but torch {version('torch')}"
    if device == "cuda" and (obstacle := _obstacle_to_cuda()):
        return f"{start} {obstacle}."
    other = next(name for name in ("mps", "cuda", "cpu") if find_card(name))
    return f"{start} finds no such GPU here. Try device={other}."


def _obstacle_to_cuda() -> str | None:
    """What keeps torch from an NVIDIA card that the machine does have."""
    import torch

    if torch.cuda.is_available():
        return f"has no kernels for the {torch.cuda.get_device_properties(0).name}. For so old a card, {_OLDER_BUILD}"
    if not (driver := _nvidia_driver()):
        return None
    if not torch.version.cuda:
        return "is a build without CUDA. Install one with it, as pytorch.org/get-started shows"
    needed = _OLDEST_DRIVER.get(torch.version.cuda.partition(".")[0], 0)
    if driver < needed:
        return f"needs NVIDIA's driver {needed} or later, and this machine has {driver}. Update it, or {_OLDER_BUILD}"
    return None


def _card_is_too_old() -> bool:
    """torch counts a V100 as available, and then fails at the first kernel."""
    import torch

    builds = torch.cuda.get_arch_list()  # such as sm_75 and sm_90a
    capabilities = [int(name[3:].rstrip("af")) for name in builds if name.startswith("sm_")]
    first = torch.cuda.get_device_properties(0)
    return 10 * first.major + first.minor < min(capabilities, default=0)


def _nvidia_driver() -> int | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout
        return int(answer.partition(".")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
