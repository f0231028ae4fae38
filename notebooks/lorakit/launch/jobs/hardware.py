"""The machines on offer, and whether one can hold a recipe. The memory is modelled."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...devices import FLASH_GENERATIONS
from ...errors import InputError
from ...recipe import Recipe
from ...sizes import GB, OVERHEAD_GB, ModelSize, size_for, trainer_gb

VLLM_MEMORY_SHARE = 0.85
ATTENTION_KERNEL = "kernels-community/flash-attn3"  # TRL's choice


class Gpu(NamedTuple):
    """One card, from its maker's data sheet."""

    name: str
    generation: int  # the first part of its compute capability
    gb: int
    tflops: int  # dense bfloat16
    gb_per_s: int


class Flavor(NamedTuple):
    """A type of machine."""

    gpu: Gpu
    gpus: int
    ram_gb: int
    usd_per_hour: float


_TABLES = tomllib.loads(Path(__file__).with_name("hardware.toml").read_text())
_GPUS = {key: Gpu(**row) for key, row in _TABLES["gpus"].items()}
L4, L40S, A10G, A100, RTX_PRO, H200 = (_GPUS[key] for key in ("L4", "L40S", "A10G", "A100", "RTX_PRO", "H200"))
FLAVORS = {name: Flavor(**row | {"gpu": _GPUS[row["gpu"]]}) for name, row in _TABLES["flavors"].items()}


def cache_tokens(size: ModelSize, flavor: Flavor) -> float:
    """How many tokens a replica's cache holds, in what its bfloat16 weights leave."""
    usable_gb = flavor.gpus * (VLLM_MEMORY_SHARE * flavor.gpu.gb - OVERHEAD_GB)
    return (usable_gb * GB - 2 * size.parameters) / size.cache_bytes


def check_fit(recipe: Recipe, prices: Mapping[str, float]) -> None:
    """Refuse hardware that cannot run the recipe, and name the cheapest that can.

    Each GPU of the trainer must hold its share of the float32 weights, the activations of the longest
    row, and 2 GB of overhead. It also holds a whole bfloat16 copy of the weights, unless
    `reshard_after_forward` is on. A replica may use 85% of its GPU's memory. That must hold the
    bfloat16 weights, the cache of one full context, and 2 GB of overhead.
    """
    size = size_for(recipe)
    if size and recipe.context > size.positions:
        raise InputError(f"context={recipe.context} is more than the {size.positions} positions of {recipe.model}.")
    usable = sorted(FLAVORS.keys() & prices.keys(), key=lambda name: (prices[name], name))
    refusals = []
    for key, obstacle in {"trainer_flavor": _trainer_obstacle, "replica_flavor": _replica_obstacle}.items():
        name = getattr(recipe, key)
        if name not in usable:
            reason = "is a T4, which lacks the bfloat16 that Jobs use" if name.startswith("t4") else "is no known GPU"
            raise InputError(f"{key}={name} {reason}. Choose from {', '.join(usable)}.")
        if reason := obstacle(recipe, size, FLAVORS[name]):
            fitting = [other for other in usable if not obstacle(recipe, size, FLAVORS[other])]
            refusals.append(f"{key}={name} {reason}. {_advice(key, FLAVORS[name].gpus, fitting)}")
    if refusals:
        raise InputError("\n".join(refusals))
    if recipe.ranks != (gpus := FLAVORS[recipe.trainer_flavor].gpus):
        raise InputError(f"trainer_flavor={recipe.trainer_flavor} has {gpus} GPUs, so set ranks={gpus}.")
    spread = any(re.match(r"--(tensor|pipeline).parallel|-[tp]p\b", flag) for flag in recipe.vllm_args)
    if (gpus := FLAVORS[recipe.replica_flavor].gpus) > 1 and not spread:
        cure = f"Choose a flavor with one and more replicas, or set vllm_args=--tensor-parallel-size={gpus}."
        raise InputError(f"replica_flavor={recipe.replica_flavor} has {gpus} GPUs, and vLLM would use one. {cure}")


def unchecked(recipe: Recipe) -> list[str]:
    """What `check_fit` could not judge."""
    doubts = []
    if not size_for(recipe):
        doubts.append(f"memory: the configuration of {recipe.model} is out of reach, so a 1.5B model is priced")
    elif _changes_memory(recipe):
        doubts.append("the replicas' memory, which vllm_args changes")
    if _kernel(recipe) not in (ATTENTION_KERNEL, "sdpa"):
        doubts.append(f"whether attention={recipe.attention} is built for the GPUs of {recipe.trainer_flavor}")
    return doubts


def _kernel(recipe: Recipe) -> str:
    return recipe.attention.partition("@")[0] or ATTENTION_KERNEL


def _changes_memory(recipe: Recipe) -> bool:
    return any(re.match(r"--(quantization|gpu.memory|cpu.offload|kv.cache)|-q\b", flag) for flag in recipe.vllm_args)


def _trainer_obstacle(recipe: Recipe, size: ModelSize | None, flavor: Flavor) -> str:
    if _kernel(recipe) == ATTENTION_KERNEL and flavor.gpu.generation not in FLASH_GENERATIONS:
        return f"has {flavor.gpu.name} GPUs, which need attention=sdpa: {ATTENTION_KERNEL} is only for sm80 and sm90"
    if not size:
        return ""
    if (needed := trainer_gb(recipe, size, flavor.gpus)) > flavor.gpu.gb:
        return f"has {flavor.gpu.gb} GB a GPU, and training needs about {needed:.0f} (modelled)"
    if (needed := 4 * size.parameters / GB) > flavor.ram_gb:
        return f"has {flavor.ram_gb} GB of RAM, and loading the model takes {needed:.0f}"
    return ""


def _replica_obstacle(recipe: Recipe, size: ModelSize | None, flavor: Flavor) -> str:
    if not size or _changes_memory(recipe) or cache_tokens(size, flavor) >= recipe.context:
        return ""
    needed = (2 * size.parameters + recipe.context * size.cache_bytes) / GB + OVERHEAD_GB * flavor.gpus
    offered = VLLM_MEMORY_SHARE * flavor.gpu.gb * flavor.gpus
    return f"gives vLLM {offered:.0f} GB, and the model with one full context needs about {needed:.0f} (modelled)"


def _advice(key: str, gpus: int, fitting: list[str]) -> str:
    if not fitting:
        leaner = "gradient_checkpointing=true, reshard_after_forward=true, " if key == "trainer_flavor" else ""
        return f"No flavor would do. Try {leaner}a shorter context or a smaller model."
    # As many GPUs as before, if that can be, since `ranks` is part of the experiment.
    name = min(fitting, key=lambda name: FLAVORS[name].gpus != gpus)
    settings = f"--set {key}={name}"
    if (count := FLAVORS[name].gpus) != gpus:
        setting = "ranks" if key == "trainer_flavor" else "vllm_args=--tensor-parallel-size"
        settings += f" --set {setting}={count}"
    return f"This would fit: {settings}"
