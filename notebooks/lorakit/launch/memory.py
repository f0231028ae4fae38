"""How the trainer and the replicas of a local run share one device. It is the Jobs plan's model, and unmeasured."""

from typing import NamedTuple

from ..devices import Card
from ..errors import InputError
from ..recipe import Recipe
from ..sizes import GB, KNOWN_SIZES, OVERHEAD_GB, size_of, trainer_gb

ENGINE_OVERHEAD_GB = 1  # the embedded engine captures no graphs
A_SMALL_CARD = Card("a T4", 16, generation=7)  # what a plan assumes where the device is missing


class Shares(NamedTuple):
    """`least_gb` is what the weights alone take. `most_gb` has the trainer's longest row, and full caches."""

    least_gb: float
    most_gb: float
    replica_gb: float
    cache_tokens: int
    cache_bytes: int


def shares(recipe: Recipe, card: Card) -> Shares | None:
    """None if the model's configuration is out of reach."""
    size = size_of(recipe.model if recipe.model in KNOWN_SIZES else recipe.model_source)
    if not size:
        return None
    is_float32 = card.trainer_dtype(recipe) == "float32"  # then activations are twice as wide, and no weight is copied
    wide = size._replace(hidden=2 * size.hidden, intermediate=2 * size.intermediate) if is_float32 else size
    as_run = recipe.model_copy(update={"attention": card.attention(recipe), "reshard_after_forward": is_float32})
    trainers = recipe.ranks if recipe.device == "cpu" else 1
    training_gb = trainers * trainer_gb(as_run, wide, gpus=1)

    replicas = 0 if recipe.replica_urls else recipe.replicas
    is_vllm = recipe.engine == "vllm"
    width = 2 if card.engine_dtype == "bfloat16" or (is_vllm and card.generation) else 4
    weights_gb, token_bytes = width * size.parameters / GB, width * size.cache_bytes // 2
    empty_gb = weights_gb + (OVERHEAD_GB if is_vllm else ENGINE_OVERHEAD_GB)
    room = ((card.gb - training_gb) / recipe.replicas - empty_gb) * GB / token_bytes
    wanted = recipe.in_flight * recipe.context / recipe.replicas
    tokens = int(max(2 * recipe.context, min(wanted, room)))
    replica_gb = empty_gb + tokens * token_bytes / GB
    least_gb = trainers * 4 * size.parameters / GB + replicas * weights_gb
    return Shares(least_gb, training_gb + replicas * replica_gb, replica_gb, tokens, tokens * token_bytes)


def check_room(recipe: Recipe, card: Card) -> str | None:
    """Refuses what cannot fit, and says how much the rest takes. None if the model's size is unknown."""
    if recipe.device != "cpu" and recipe.ranks > card.gpus:
        raise InputError(f"ranks={recipe.ranks} needs a GPU for each, and this machine has {card.gpus}.")
    if not (needed := shares(recipe, card)):
        return None
    if needed.least_gb > card.gb:
        cause = f"The weights of {recipe.model} take {needed.least_gb:.0f} GB in the trainer and the replicas"
        cure = "Choose a smaller model, fewer replicas, or a preset for Jobs."
        raise InputError(f"{cause}, and {card.name} has {card.gb:.0f}. {cure}")
    verdict = f"Memory: up to {needed.most_gb:.1f} of the {card.gb:.0f} GB of {card.name} (modelled)."
    if round(needed.most_gb - card.gb, 1) > 0:
        return f"Warning: {verdict} If it runs out, set gradient_checkpointing=true, or lower micro_batch or context."
    return verdict
