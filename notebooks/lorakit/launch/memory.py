"""How the trainer and the replicas of a local run share one device's memory. The figures are modelled."""

from typing import NamedTuple

from ..devices import T4_GENERATION, Card
from ..errors import InputError
from ..recipe import Recipe
from ..sizes import GB, MOST_PACKED_GB, OVERHEAD_GB, ModelSize, size_for, trainer_gb

ENGINE_OVERHEAD_GB = 1  # the embedded engine captures no graphs
A_SMALL_CARD = Card("a T4", 16, generation=T4_GENERATION)  # what a plan assumes where the device is missing


class Shares(NamedTuple):
    """What a run takes of the device."""

    least_gb: float  # the weights alone
    most_gb: float  # with the trainer's longest row, and full caches
    replica_gb: float  # each replica's part of that
    cache_tokens: int  # of each replica
    cache_bytes: int


def shares(recipe: Recipe, card: Card) -> Shares | None:
    """None if the model's configuration is out of reach."""
    size = size_for(recipe)
    if not size:
        return None
    trainers = recipe.ranks if recipe.device == "cpu" else 1  # on GPUs, each rank has its own
    training_gb = trainers * _trainer_gb(recipe, size, card)

    width = _replica_width(recipe, card)
    weights_gb = width * size.parameters / GB
    token_bytes = width * size.cache_bytes // 2
    empty_gb = weights_gb + (OVERHEAD_GB if recipe.engine == "vllm" else ENGINE_OVERHEAD_GB)
    if recipe.engine != "vllm" and recipe.device == "cpu" and weights_gb <= MOST_PACKED_GB:
        empty_gb += weights_gb

    # A cache holds every rollout at full length, if the trainer leaves room for that, and two at the least.
    room_gb = (card.gb - training_gb) / recipe.replicas - empty_gb
    wanted_tokens = recipe.in_flight * recipe.context / recipe.replicas
    fitting_tokens = min(wanted_tokens, room_gb * GB / token_bytes)
    cache_tokens = int(max(2 * recipe.context, fitting_tokens))
    cache_bytes = cache_tokens * token_bytes

    replicas = 0 if recipe.replica_urls else recipe.replicas
    replica_gb = empty_gb + cache_bytes / GB
    least_gb = trainers * 4 * size.parameters / GB + replicas * weights_gb
    most_gb = training_gb + replicas * replica_gb
    return Shares(least_gb, most_gb, replica_gb, cache_tokens, cache_bytes)


def _trainer_gb(recipe: Recipe, size: ModelSize, card: Card) -> float:
    is_float32 = card.trainer_dtype(recipe) == "float32"
    if is_float32:  # its activations are as large as those of a 16-bit model of twice the width
        size = size._replace(hidden=2 * size.hidden, intermediate=2 * size.intermediate)
    # A 16-bit trainer keeps a 16-bit copy of the weights, as FSDP2 does when it does not reshard.
    as_run = recipe.model_copy(update={"attention": card.attention(recipe), "reshard_after_forward": is_float32})
    return trainer_gb(as_run, size, gpus=1)


def _replica_width(recipe: Recipe, card: Card) -> int:
    """The bytes of one number. vLLM uses 16 bits on every NVIDIA card."""
    if recipe.engine == "vllm" and card.generation:
        return 2
    return 2 if card.engine_dtype == "bfloat16" else 4


def check_room(recipe: Recipe, card: Card) -> str | None:
    """Refuses what cannot fit, and says how much the rest takes. None if the model's size is unknown."""
    if recipe.device != "cpu" and recipe.ranks > card.gpus:
        raise InputError(f"ranks={recipe.ranks} needs a GPU for each, and this machine has {card.gpus}.")
    needed = shares(recipe, card)
    if not needed:
        return None
    if needed.least_gb > card.gb:
        cause = f"The weights of {recipe.model} take {needed.least_gb:.0f} GB in the trainer and the replicas"
        cure = "Choose a smaller model, fewer replicas, or a preset for Jobs."
        raise InputError(f"{cause}, and {card.name} has {card.gb:.0f}. {cure}")
    verdict = f"Memory: up to {needed.most_gb:.1f} of the {card.gb:.0f} GB of {card.name} (modelled)."
    if round(needed.most_gb - card.gb, 1) > 0:
        cure = "If it runs out, set gradient_checkpointing=true, or lower micro_batch or context."
        return f"Warning: {verdict} {cure}"
    return verdict
