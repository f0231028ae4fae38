"""`fast_step`: TRL 1.14.2's training step with less work, and with the same loss and gradients.

tests/benchmarks/step.py measures the gain.
"""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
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
    score = compiled(frozen_head.score)
    frozen_head.install(causal, temperature, score, frozen_head.HEAD_TOKENS, _sequence_bounds)
    if causal.dtype == torch.float32:  # PEFT's cast to the adapter's float32 is then idle, or undone by autocast
        for module in causal.modules():
            if isinstance(module, LoraLayer):
                module.cast_input_dtype_enabled = False


def _sequence_bounds(position_ids: Tensor) -> dict[str, Any]:
    """Found once for a row. Otherwise FlashAttention's wrapper waits for the GPU in every layer to find them."""
    (starts, _), (length, _) = prepare_fa_kwargs_from_position_ids(position_ids)
    longest = int(length)
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
