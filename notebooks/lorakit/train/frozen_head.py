"""Scores tokens under a frozen output head, and needs no logits in the backward pass.

With a frozen head, a token's gradient is one number times a vector that the forward pass can already compute: its
slope. TRL computes the logits again in the backward pass, and then multiplies by the head in float32.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HEAD_TOKENS = 2048  # scored at a time. With Qwen's vocabulary their logits take 0.6 GB in bfloat16


def score(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's log-probability, the entropy, and the log-probability's derivative by `hidden`."""
    logits = (hidden @ weight.T).float() / temperature
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    entropy = -(probs * logprobs).sum(-1)

    is_target = torch.arange(len(weight), device=weight.device) == targets[:, None]
    by_logits = (is_target.float() - probs).to(weight.dtype)
    slope = by_logits @ weight / temperature
    return logprobs.gather(-1, targets[:, None])[:, 0], entropy, slope


class FrozenHead(torch.autograd.Function):
    """`FrozenHead.apply(hidden, weight, targets, temperature, score)` gives the log-probabilities and entropies."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, score: Callable
    ) -> tuple[Tensor, Tensor]:
        # A compiled `score` would compile again for a last piece of one token, or for a view. So: equal copies.
        count = max(1, math.ceil(len(hidden) / HEAD_TOKENS))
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
        return by_hidden, None, None, None, None
