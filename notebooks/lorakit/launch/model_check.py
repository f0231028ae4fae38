"""Refuses a model that would fail, or be trained wrongly, before anything starts. Reads no weights."""

import contextlib
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError
from ..recipe import Recipe, suggestion
from ..task.layers import adaptable_layers
from ..task.replies import load_tokenizer

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# What only the configuration of a model with recurrent or convolution layers has.
STATE_SIZES = ("state_size", "ssm_state_size", "mamba_d_state", "lru_width", "conv_L_cache")


def checked_tokenizer(recipe: Recipe) -> tuple[Any, tuple[int, ...]]:
    """The model's tokenizer and its stop tokens."""
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file

    try:
        config = AutoConfig.from_pretrained(recipe.model_source)
        tokenizer, stops = load_tokenizer(recipe.model_source)
    except (OSError, ValueError) as error:
        with contextlib.suppress(OSError):
            if find_adapter_config_file(recipe.model) or Path(recipe.model, runfolder.FINAL).is_dir():
                cure = "Give it as init_adapter, with its base model as model."
                raise InputError(f"model={recipe.model} is an adapter. {cure}") from None
        raise InputError(f"model={recipe.model} is neither a model folder nor a Hub model in reach: {error}") from error
    if not tokenizer.chat_template:
        raise InputError(f"model={recipe.model} has no chat template, which TRL's rollout worker needs.")
    _check_architecture(recipe, config.get_text_config())
    if recipe.fast_step:
        from ..train.fast_step import MODEL_TYPES

        if config.model_type not in MODEL_TYPES:
            raise InputError(f"fast_step knows {', '.join(MODEL_TYPES)}, and {recipe.model} is a {config.model_type}.")
    if recipe.target_modules != ["all-linear"]:
        _check_target_modules(recipe)
    return tokenizer, stops


def _check_architecture(recipe: Recipe, config: Any) -> None:
    if recipe.context > (limit := getattr(config, "max_position_embeddings", recipe.context)):
        raise InputError(f"context={recipe.context} is more than the {limit} positions of {recipe.model}.")
    other_layers = set(getattr(config, "layer_types", None) or []) - ATTENTION_LAYERS
    if other_layers or any(hasattr(config, name) for name in STATE_SIZES):
        raise InputError(
            f"model={recipe.model} has {' and '.join(sorted(other_layers)) or 'recurrent'} layers. TRL packs samples "
            "into one row, and such layers carry their state from each into the next, so it would train on wrong "
            "probabilities. Choose a model with attention layers only, such as Qwen3."
        )
    is_embedded = recipe.engine == "embedded" and not recipe.replica_urls
    if is_embedded and (getattr(config, "attn_logit_softcapping", None) or config.model_type == "gpt_oss"):
        raise InputError(f"model={recipe.model} needs engine=vllm: the embedded engine has no soft-capping or sinks.")


def _check_target_modules(recipe: Recipe) -> None:
    """PEFT is content if any one of the names matches."""
    layers = adaptable_layers(recipe.model_source)
    kinds = sorted({layer.rpartition(".")[2] for layer in layers})
    for name in recipe.target_modules:
        if not any(f".{layer}".endswith(f".{name}") for layer in layers):
            cause = f"{recipe.model} has no linear layer {name!r}."
            raise InputError(f"target_modules: {cause}{suggestion(name, kinds)} It has {', '.join(kinds)}.")
