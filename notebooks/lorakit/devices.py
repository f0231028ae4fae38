"""What a recipe's `device` is on this machine, and the precision and attention that it has."""

import os
from importlib.metadata import version
from typing import NamedTuple

from .errors import InputError
from .imports import whole_imports
from .recipe import Recipe

FLASH_GENERATIONS = (8, 9)  # Ampere and Ada, and Hopper


class Card(NamedTuple):
    """A GPU, or the CPU in its place."""

    name: str
    gb: float
    gpus: int = 1
    generation: int = 0  # the first part of an NVIDIA card's compute capability

    @property
    def engine_dtype(self) -> str:
        """Never float16: nothing would notice its overflow there. Nor bfloat16 where that is only emulated."""
        return "bfloat16" if self.generation >= 8 else "float32"

    def trainer_dtype(self, recipe: Recipe) -> str:
        """Of the matrix products. The weights and the adapter are always float32."""
        return "float16" if self.generation == 7 and recipe.trl.get("fp16", True) else self.engine_dtype

    def attention(self, recipe: Recipe) -> str:
        """The trainer's kernel. Empty for TRL's own FlashAttention-3, which is fetched from the Hub."""
        has_flash = self.generation in FLASH_GENERATIONS and not recipe.share_prompts  # that needs a mask
        return recipe.attention or ("" if has_flash else "sdpa")


@whole_imports()
def find_card(device: str) -> Card | None:
    """Takes none of the card's memory."""
    if device == "cpu":
        return Card("this machine", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9)
    import torch

    if device == "cuda" and torch.cuda.is_available():
        first = torch.cuda.get_device_properties(0)
        return Card(f"the {first.name}", first.total_memory / 1e9, torch.cuda.device_count(), first.major)
    if device == "mps" and torch.backends.mps.is_available():
        return Card("this Mac's GPU", torch.mps.recommended_max_memory() / 1e9)
    return None


def require_card(device: str) -> Card:
    if card := find_card(device):
        return card
    other = "mps" if find_card("mps") else "cuda" if find_card("cuda") else "cpu"
    raise InputError(f"device={device}, but torch {version('torch')} finds no such GPU here. Try device={other}.")
