"""Compiles each layer of a Llama or Qwen model as two halves, around its attention kernel.

Neither half sees where a row's sequences begin. So one compilation serves every row and layer, whatever the kernel.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def compile_layers(decoder: Any, compiled: Callable) -> None:
    """`compiled` is `torch.compile` with its options."""
    before, after = compiled(_before_attention), compiled(_after_attention)
    family = sys.modules[type(decoder.layers[0].self_attn).__module__]  # such as modeling_qwen2

    def in_halves(layer: Any, hidden: Tensor, attention_mask: Any, position_embeddings: Any, **options: Any) -> Tensor:
        attention = layer.self_attn
        kernel_name = decoder.config._attn_implementation
        kernel = ALL_ATTENTION_FUNCTIONS.get_interface(kernel_name, family.eager_attention_forward)
        heads = before(layer, hidden, *position_embeddings, family.apply_rotary_pos_emb)
        attended, _ = kernel(
            attention,
            *(part.transpose(1, 2) for part in heads),
            attention_mask,
            dropout=attention.attention_dropout if layer.training else 0.0,
            scaling=attention.scaling,
            sliding_window=getattr(attention, "sliding_window", None),
            **options,
        )
        return after(layer, hidden, attended.flatten(2).contiguous())

    def forward(layer: Any, hidden: Tensor, **options: Any) -> Tensor:
        compute: Callable = functools.partial(in_halves, layer, **options)
        # transformers checkpoints inside the class's `forward`, which this replaces.
        if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
            return layer._gradient_checkpointing_func(compute, hidden)
        return compute(hidden)

    for each in decoder.layers:
        each.forward = types.MethodType(forward, each)


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, rotate: Callable) -> tuple[Tensor, ...]:
    attention = layer.self_attn
    normed = layer.input_layernorm(hidden)
    query, key, value = (
        project(normed).unflatten(-1, (-1, attention.head_dim))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = rotate(query, key, cos, sin, unsqueeze_dim=2)
    return query, key, value


def _after_attention(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.o_proj(attended)
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
