"""Shrinks a model's configuration until the model takes a moment to run. Works on plain dicts, and imports no torch.

Only sizes change. Whatever says how the model computes stays, and what would show only on long texts or large numbers,
such as a window or a cap, is made small enough to show.
"""

import re
from typing import Any

Config = dict[str, Any]

VOCABULARY = 320
CONTEXT = 64
_HEADS = 4
_WINDOW = 8
_LAYERS = 2

_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "emb_dim")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
_KEY_HEADS = re.compile(r"(key_value|kv)_heads|^kv_n_heads")
_QUERY_HEADS = re.compile(r"attention_heads")
_WINDOWS = re.compile(r"^(sliding_window(_size)?|attention_chunk_size|window_size|index_topk|keep_window_size)$")
_SOFT_CAPS = re.compile(r"logit_softcapping$")
_TOKEN_IDS = re.compile(r"token_(id|index)$")
_CEILINGS = {  # the first pattern that a key matches says how large its value may be
    re.compile(r"vocab_size"): VOCABULARY,
    re.compile(r"intermediate|ffn_dim|ffn_hidden|^n_inner$|^d_ff$|^dff$|^d_inner$|^mlp_dim$"): 64,
    re.compile(r"^(q|kv|o)_lora_rank$"): 32,
    re.compile(r"experts_per_tok|^moe_(k|topk|top_k)$|^top_k_experts$"): 2,
    re.compile(r"^(num_(local_)?|n_routed_|moe_num_)experts$|^zero_expert_num$"): 4,
    re.compile(r"^(n_group|topk_group|first_k_dense_replace|num_dense_layers)$"): 1,
    re.compile(r"^(mamba_)?chunk_size$|state_size$|^mamba_d_state$"): 8,
}
_NOT_COMPUTED_WITH = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "auto_map")


def narrowed(config: Config, context: int) -> Config:
    """With all its layers, each of them small. `context` is the longest text that the real model will see."""
    small = {key: _shrunk(key, value, context) for key, value in config.items() if key not in _NOT_COMPUTED_WITH}
    width_key, head_key = _first(config, _WIDTH_KEYS), _first(config, _HEAD_KEYS)
    if width_key and head_key and config[head_key] > _HEADS:
        width, heads = config[width_key], config[head_key]
        small[head_key] = _HEADS
        # A head keeps its width, since rotary embeddings are configured for it.
        head_width = config.get("head_dim") or width // heads
        heads_fill_the_width = head_width * heads == width
        small[width_key] = _HEADS * (head_width if heads_fill_the_width else 32)
        _match_head_counts(small, heads)
    return small


def shortened(config: Config) -> Config:
    """With only its first layers: as many as it takes for every kind of layer to appear."""
    short = {key: shortened(value) if isinstance(value, dict) else value for key, value in config.items()}
    if config.get("num_kv_shared_layers"):  # those are the last ones
        return short
    for depth_key in _DEPTH_KEYS:
        depth = config.get(depth_key)
        if not isinstance(depth, int) or depth <= _LAYERS:
            continue
        by_layer = {key: value for key, value in config.items() if isinstance(value, list) and len(value) == depth}
        kinds = [str([values[layer] for values in by_layer.values()]) for layer in range(depth)]
        short[depth_key] = kept = max(_LAYERS, *(kinds.index(kind) + 1 for kind in kinds))
        short |= {key: values[:kept] for key, values in by_layer.items()}
        if overrides := config.get("per_layer_config"):
            short["per_layer_config"] = {layer: one for layer, one in overrides.items() if int(layer) < kept}
    return short


def _shrunk(key: str, value: Any, context: int) -> Any:
    if isinstance(value, dict):
        return narrowed(value, context)
    if isinstance(value, list):
        return [_shrunk(key, one, context) for one in value]
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0:
        return value
    if _WINDOWS.search(key):
        return _WINDOW if value < context else max(value, CONTEXT)
    if _SOFT_CAPS.search(key):
        return 2.0
    if _TOKEN_IDS.search(key):
        return value % VOCABULARY
    ceiling = next((most for pattern, most in _CEILINGS.items() if pattern.search(key)), value)
    return min(value, ceiling)


def _match_head_counts(config: Config, former_heads: int) -> None:
    """Heads that shared their keys still do, and heads that did not still do not."""

    def matched(key: str, count: Any) -> Any:
        if isinstance(count, list):
            return [matched(key, one) for one in count]
        if not isinstance(count, int):
            return count
        return _HEADS if _QUERY_HEADS.search(key) or count == former_heads else min(count, 2)

    for key, value in config.items():
        if _KEY_HEADS.search(key) or _QUERY_HEADS.search(key):
            config[key] = matched(key, value)
        elif key == "attn_config":
            _match_head_counts(value, former_heads)


def _first(config: Config, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if isinstance(config.get(key), int)), None)
