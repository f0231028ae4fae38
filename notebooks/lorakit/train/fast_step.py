"""`fast_step`: TRL 1.14.2's training step with less work, and with the same loss and gradients.

tests/benchmarks/step.py measures the gain.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

from . import frozen_head
from .compiled_layers import compile_layers
from .zero_advantages import skip_zero_advantages

__all__ = ["MODEL_TYPES", "skip_zero_advantages", "speed_up"]

MODEL_TYPES = ("llama", "qwen2", "qwen3")


def speed_up(model: Any, temperature: float, *, backend: str = "inductor") -> None:
    """Give TRL's PEFT model a cheaper head and compiled layers. Call it before `train`, with `trainer.model`."""
    causal = model.get_base_model()
    if (model_type := causal.config.model_type) not in MODEL_TYPES:
        raise ValueError(f"The fast step knows the layers of {', '.join(MODEL_TYPES)}, not {model_type}.")
    if causal.lm_head.weight.requires_grad:
        raise ValueError("The fast step needs a frozen output head.")

    compiled: Any = torch.compile(dynamic=True, backend=backend)
    compile_layers(causal.model, compiled)
    forward = functools.partial(_forward, temperature=temperature, score=compiled(frozen_head.score))
    causal.forward = types.MethodType(forward, causal)
    if causal.dtype == torch.float32:  # PEFT's cast to the adapter's float32 is then idle, or undone by autocast
        for module in causal.modules():
            if isinstance(module, LoraLayer):
                module.cast_input_dtype_enabled = False


def _forward(
    causal: Any,
    input_ids: Tensor,
    position_ids: Tensor,
    completion_mask: Tensor,
    temperature: float,
    score: Callable,
    **_: Any,
) -> dict[str, Tensor]:
    """What TRL's loss asks of the model: each next token's log-probability and entropy, or 0 outside a reply."""
    bounds = _sequence_bounds(position_ids)
    hidden = causal.model(input_ids=input_ids, position_ids=position_ids, use_cache=False, **bounds).last_hidden_state

    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    weight = causal.lm_head.weight.to(dtype)
    if isinstance(weight, DTensor):  # FSDP2 gathers a module's weights only when the module is called
        weight = weight.full_tensor()

    trained = completion_mask[:, 1:].bool()
    states = hidden[:, :-1][trained].to(dtype)
    targets = input_ids[:, 1:][trained]
    logprobs, entropy = frozen_head.FrozenHead.apply(states, weight, targets, temperature, score)
    zeros = logprobs.new_zeros(trained.shape)
    return {"log_probs": zeros.masked_scatter(trained, logprobs), "entropy": zeros.masked_scatter(trained, entropy)}


def _sequence_bounds(position_ids: Tensor) -> dict[str, Any]:
    """Found once for a row. Otherwise FlashAttention's wrapper waits for the GPU in every layer to find them."""
    (starts, _), (length, _) = prepare_fa_kwargs_from_position_ids(position_ids)
    longest = int(length)
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
