"""Which of a model's layers get an adapter. Reads no weights."""

import re
from typing import Any

from ..recipe import Recipe
from ..task.layers import adaptable_layers, text_model_name

# While it decodes, vLLM folds this layer's base weights into DeepSeek's attention, and would ignore its adapter.
IGNORED_BY_VLLM = "kv_b_proj"
_IN_ATTENTION = re.compile(r"\.\w*(attn|attention)\.")


def target_modules(recipe: Recipe) -> list[str]:
    """The recipe's, with `all-linear` narrowed to what a replica can serve.

    On a mixture of experts, PEFT would adapt the fused experts too, and TRL cannot sync such an adapter.
    """
    if recipe.target_modules != ["all-linear"]:
        return recipe.target_modules
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(recipe.model_source, revision=recipe.model_revision).get_text_config()
    has_experts = _has_experts(config)
    if not has_experts and not getattr(config, "kv_lora_rank", None):
        return recipe.target_modules
    layers = adaptable_layers(recipe.model_source, recipe.model_revision)
    if has_experts:
        layers = [layer for layer in layers if _IN_ATTENTION.search(layer)]
    inside_a_block = {re.sub(r".*?\.\d+\.", "", layer, count=1) for layer in layers}
    return sorted(name for name in inside_a_block if not name.endswith(IGNORED_BY_VLLM))


def outside_text_model(recipe: Recipe) -> str | None:
    """A pattern for all that is not to be adapted. A vision tower gets no gradient from text."""
    name = text_model_name(recipe.model_source, recipe.model_revision)
    return rf"(?!{re.escape(name)}\.).*" if name else None


def _has_experts(config: Any) -> bool:
    counts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return any(getattr(config, name, None) for name in counts)
