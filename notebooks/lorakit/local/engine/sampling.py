"""Turns logits into tokens and their log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """A request's settings, under the names of vLLM's API."""

    max_tokens: int = 16
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    logprobs: int = 0  # how many of the likeliest tokens to report beside the sampled one
    prompt_logprobs: bool = False
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()


def sample(logits: Tensor, settings: Sequence[Sampling], draws: Sequence[float]) -> tuple[Tensor, Tensor]:
    """One token a row, and the log-probabilities it was drawn from, after temperature and filters.

    Each request brings its own uniform draw, so a seeded request does not depend on what shares its batch.
    """
    temperatures = logits.new_tensor([s.temperature or 1.0 for s in settings])
    logprobs = (logits / temperatures[:, None]).log_softmax(-1)
    for row, s in enumerate(settings):
        if s.temperature and (s.top_k > 0 or s.top_p < 1 or s.min_p > 0):
            logprobs[row] = _filter(logprobs[row], s)
    tokens = _draw(logprobs.exp(), draws)
    if greedy := [row for row, s in enumerate(settings) if s.temperature == 0]:
        tokens[greedy] = logits[greedy].argmax(-1)
    return tokens, logprobs


def _draw(probs: Tensor, draws: Sequence[float]) -> Tensor:
    """In each row, the first token at which the running sum of `probs` passes the draw."""
    # A CPU adds up in float64 whatever it stores, and Apple's GPUs cannot.
    sums = probs.cumsum(-1, dtype=torch.float64) if probs.is_cuda else probs.cpu().cumsum_(-1)
    totals = sums[:, -1:]
    just_below = totals.nextafter(torch.zeros_like(totals))  # or rounding could choose a token that was filtered out
    targets = (sums.new_tensor(draws)[:, None] * totals).minimum(just_below)
    return torch.searchsorted(sums, targets, right=True)[:, 0].clamp(max=probs.shape[1] - 1).to(probs.device)


def _filter(logprobs: Tensor, s: Sampling) -> Tensor:
    probs, order = logprobs.exp().sort(descending=True)
    probs *= probs >= s.min_p * probs[0]  # indexing by a mask would wait for the GPU
    if s.top_k > 0:
        probs[s.top_k :] = 0
    probs *= probs.cumsum(0) - probs < s.top_p * probs.sum()
    return logprobs.masked_fill(probs.scatter(0, order, probs) == 0, -torch.inf).log_softmax(-1)
