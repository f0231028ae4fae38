"""The size of a model, and the memory that training it takes. The memory is modelled."""

import functools
from typing import NamedTuple

from .imports import whole_imports
from .keys import Recipe

GB = 1e9
OVERHEAD_GB = 2  # CUDA's context, workspaces and one chunk of logits
MOST_PACKED_GB = 2  # on a CPU, the embedded engine keeps a second copy of weights up to this size: see products.py


class ModelSize(NamedTuple):
    """What decides a model's memory and pace."""

    parameters: int
    layers: int
    hidden: int
    intermediate: int
    cache_bytes: int  # a token's keys and values, in bfloat16
    positions: int


# The kit's own models, so that planning them needs no network.
KNOWN_SIZES = {
    "Qwen/Qwen2.5-Math-1.5B": ModelSize(1_543_714_304, 28, 1536, 8960, cache_bytes=28_672, positions=4096),
    "Qwen/Qwen2.5-0.5B-Instruct": ModelSize(494_032_768, 24, 896, 4864, cache_bytes=12_288, positions=32_768),
    "toy": ModelSize(357_312, 3, 96, 256, cache_bytes=1152, positions=4096),
}
PUBLISHED_SIZE = KNOWN_SIZES["Qwen/Qwen2.5-Math-1.5B"]


def size_for(recipe: Recipe) -> ModelSize | None:
    return size_of(recipe.model if recipe.model in KNOWN_SIZES else recipe.model_source)


@functools.cache
@whole_imports()
def size_of(model: str) -> ModelSize | None:
    """None if the configuration is out of reach. The kit's own models need no network."""
    if model in KNOWN_SIZES:
        return KNOWN_SIZES[model]
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        with torch.device("meta"):  # shapes with no memory behind them
            parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    except (OSError, ValueError):
        return None
    text = config.get_text_config()
    layers, hidden, heads = text.num_hidden_layers, text.hidden_size, text.num_attention_heads
    head_width = getattr(text, "head_dim", None) or hidden // heads
    cache_width = head_width * (getattr(text, "num_key_value_heads", None) or heads)
    intermediate = getattr(text, "intermediate_size", None) or 4 * hidden
    positions = getattr(text, "max_position_embeddings", 2**31)
    return ModelSize(parameters, layers, hidden, intermediate, 4 * layers * cache_width, positions)


def trainer_gb(recipe: Recipe, size: ModelSize, gpus: int) -> float:
    """What each of the trainer's GPUs holds during its longest row."""
    weights = 4 * size.parameters / gpus  # TRL loads float32, and FSDP2 shards that
    if not recipe.reshard_after_forward:
        weights += 2 * size.parameters
    layer = 2 * (10 * size.hidden + 4 * size.intermediate)  # bytes that a token saves for backward
    row = recipe.token_budget or recipe.micro_batch * recipe.context
    if recipe.attention == "sdpa":
        layer += 2 * row  # its line of the mask that keeps packed samples apart
    token = layer + 2 * size.hidden * size.layers if recipe.gradient_checkpointing else layer * size.layers
    return (weights + row * token) / GB + OVERHEAD_GB
