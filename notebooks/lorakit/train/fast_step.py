"""Two opt-in ways to do TRL 1.14.2's training step with less work. Both keep its loss and its gradients.

Their speed on a GPU is unmeasured. tests/benchmarks/step.py measures it.
"""

import functools
import sys
import types
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.distributed.tensor import DTensor
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .zero_advantages import skip_zero_advantages

__all__ = ["MODEL_TYPES", "skip_zero_advantages", "speed_up"]

MODEL_TYPES = ("llama", "qwen2", "qwen3")
HEAD_TOKENS = 2048  # scored at a time. With Qwen's vocabulary their logits take 0.6 GB in bfloat16


def _score(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each target's log-probability, the entropy, and the log-probability's derivative by `hidden`."""
    logprobs = ((hidden @ weight.T).float() / temperature).log_softmax(-1)
    probs = logprobs.exp()
    chosen = torch.arange(len(weight), device=weight.device) == targets[:, None]
    slope = (chosen.float() - probs).to(weight.dtype) @ weight / temperature
    return logprobs.gather(-1, targets[:, None])[:, 0], -(probs * logprobs).sum(-1), slope


class _FrozenHead(torch.autograd.Function):
    """With a frozen head, a token's gradient is a vector that is known in the forward pass, times one number.

    So backward needs no logits. TRL computes them again, and then multiplies by the head in float32.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, targets: Any, temperature: float, score: Any) -> Any:
        pieces = max(1, -(-len(hidden) // HEAD_TOKENS))  # equal ones: a last piece of one token would recompile
        pairs = zip(hidden.tensor_split(pieces), targets.tensor_split(pieces), strict=True)
        scored = [score(part.detach().clone(), weight, wanted.clone(), temperature) for part, wanted in pairs]
        logprobs, entropy, slope = map(torch.cat, zip(*scored, strict=True))
        ctx.save_for_backward(slope)
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, by_logprobs: torch.Tensor, _: torch.Tensor) -> Any:
        (slope,) = ctx.saved_tensors
        return (by_logprobs[:, None] * slope).to(slope.dtype), None, None, None, None


def _before_attention(layer: Any, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rotate: Any) -> Any:
    attention, normed = layer.self_attn, layer.input_layernorm(hidden)
    query, key, value = (
        project(normed).unflatten(-1, (-1, attention.head_dim))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    return *rotate(query, key, cos, sin, unsqueeze_dim=2), value


def _after_attention(layer: Any, hidden: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
    hidden = hidden + layer.self_attn.o_proj(attended)
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def speed_up(model: Any, temperature: float, *, backend: str = "inductor") -> None:
    """Give TRL's PEFT model a cheaper head and compiled layers. Call it before `train`, with `trainer.model`.

    A layer is compiled as two halves around its attention kernel. Neither sees where sequences begin, so one
    compilation serves every row and every layer, whatever the kernel.
    """
    causal = model.get_base_model()
    config = causal.config
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"The fast step knows the layers of {', '.join(MODEL_TYPES)}, not {config.model_type}.")
    if causal.lm_head.weight.requires_grad:
        raise ValueError("The fast step needs a frozen output head.")
    compiled: Any = torch.compile(dynamic=True, backend=backend)
    before, after, score = compiled(_before_attention), compiled(_after_attention), compiled(_score)
    source = sys.modules[type(causal.model.layers[0].self_attn).__module__]

    def layer_forward(layer: Any, hidden: torch.Tensor, **options: Any) -> torch.Tensor:
        # transformers checkpoints inside the class's `forward`, which this replaces.
        if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
            return layer._gradient_checkpointing_func(functools.partial(halves, layer, **options), hidden)
        return halves(layer, hidden, **options)

    def halves(
        layer: Any, hidden: torch.Tensor, attention_mask: Any, position_embeddings: Any, **options: Any
    ) -> torch.Tensor:
        attention = layer.self_attn
        kernel = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, source.eager_attention_forward)
        heads = before(layer, hidden, *position_embeddings, source.apply_rotary_pos_emb)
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

    def forward(self: Any, input_ids: Any, position_ids: Any, completion_mask: Any, **_: Any) -> dict[str, Any]:
        # Found once here. Otherwise FlashAttention's wrapper waits for the GPU in every layer to find them.
        (starts, _starts), (longest, _longest) = prepare_fa_kwargs_from_position_ids(position_ids)
        bounds = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
        bounds |= dict.fromkeys(("max_length_q", "max_length_k"), int(longest))
        hidden = self.model(input_ids=input_ids, position_ids=position_ids, use_cache=False, **bounds).last_hidden_state

        device, weight = hidden.device.type, self.lm_head.weight
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        weight = weight.to(dtype)
        if isinstance(weight, DTensor):  # FSDP2 gathers a module's weights only when the module is called
            weight = weight.full_tensor()
        trained = completion_mask[:, 1:].bool()
        states, targets = hidden[:, :-1][trained].to(dtype), input_ids[:, 1:][trained]
        scored = _FrozenHead.apply(states, weight, targets, temperature, score)
        logprobs, entropy = (part.new_zeros(trained.shape).masked_scatter(trained, part) for part in scored)
        return {"log_probs": logprobs, "entropy": entropy}

    causal.forward = types.MethodType(forward, causal)
    for layer in causal.model.layers:
        layer.forward = types.MethodType(layer_forward, layer)
    if causal.dtype == torch.float32:  # PEFT's cast to the adapter's float32 is then idle, or undone by autocast
        for module in causal.modules():
            if isinstance(module, LoraLayer):
                module.cast_input_dtype_enabled = False
