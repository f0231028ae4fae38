"""Scores tokens under a frozen output head, and needs no logits in the backward pass.

With a frozen head, a token's gradient is one number times a vector that the forward pass can already compute: its
slope. TRL computes the logits again in the backward pass, and then multiplies by the head in float32.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..products import product

HEAD_TOKENS = 2048  # scored at a time. With Qwen's vocabulary their logits take 0.6 GB in bfloat16
_CHANGES_TO_LOGITS = ("logit_scale", "output_multiplier", "final_logit_softcapping")  # those that TRL applies


def score(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's log-probability, the entropy, and the log-probability's derivative by `hidden`."""
    logits = product(hidden, weight).float() / temperature
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    entropy = -(probs * logprobs).sum(-1)

    is_target = torch.arange(len(weight), device=weight.device) == targets[:, None]
    by_logits = (is_target.float() - probs).to(weight.dtype)
    slope = product(by_logits, weight.T) / temperature
    return logprobs.gather(-1, targets[:, None])[:, 0], entropy, slope


class FrozenHead(torch.autograd.Function):
    """`apply` takes the arguments of `forward`, and gives the log-probabilities and the entropies."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, score: Callable, at_a_time: int
    ) -> tuple[Tensor, Tensor]:
        # A compiled `score` would compile again for a last piece of one token, or for a view. So: equal copies.
        count = max(1, math.ceil(len(hidden) / at_a_time))
        pieces = zip(hidden.detach().tensor_split(count), targets.tensor_split(count), strict=True)
        scored = [score(states.clone(), weight, wanted.clone(), temperature) for states, wanted in pieces]
        logprobs, entropy, slope = map(torch.cat, zip(*scored, strict=True))
        ctx.save_for_backward(slope)
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, by_logprobs: Tensor, _by_entropy: Tensor) -> Any:
        (slope,) = ctx.saved_tensors
        by_hidden = (by_logprobs[:, None] * slope).to(slope.dtype)
        return by_hidden, None, None, None, None, None


def is_plain(causal: Any) -> bool:
    """Whether the model's logits are one product with frozen weights, and nothing more."""
    config, head = causal.config.get_text_config(), causal.lm_head
    is_changed = any(getattr(config, name, None) is not None for name in _CHANGES_TO_LOGITS)
    return not is_changed and head.bias is None and not head.weight.requires_grad


def install(
    causal: Any,
    temperature: float,
    score: Callable,
    tokens_at_a_time: int,
    decoder_options: Callable[[Tensor], dict[str, Any]] = lambda position_ids: {},
) -> None:
    """Replace the forward pass that TRL gave the model.

    It returns what TRL's loss asks for: each next token's log-probability and entropy, or 0 outside a reply.
    """

    def forward(self: Any, input_ids: Tensor, position_ids: Tensor, completion_mask: Tensor, **_: Any) -> Any:
        options = decoder_options(position_ids)
        output = self.model(input_ids=input_ids, position_ids=position_ids, use_cache=False, **options)
        hidden = output.last_hidden_state

        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        weight = self.lm_head.weight.to(dtype)
        if isinstance(weight, DTensor):  # FSDP2 gathers a module's weights only when the module is called
            weight = weight.full_tensor()

        trained = completion_mask[:, 1:].bool()
        states = hidden[:, :-1][trained].to(dtype)
        targets = input_ids[:, 1:][trained]
        logprobs, entropy = FrozenHead.apply(states, weight, targets, temperature, score, tokens_at_a_time)
        zeros = logprobs.new_zeros(trained.shape)
        return {"log_probs": zeros.masked_scatter(trained, logprobs), "entropy": zeros.masked_scatter(trained, entropy)}

    causal.forward = types.MethodType(forward, causal)
