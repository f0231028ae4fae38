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
    probs = logprobs.exp().cpu() if logits.is_mps else logprobs.exp()  # Apple's GPUs have no float64
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    targets = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
    greedy = torch.tensor([s.temperature == 0 for s in settings], device=logits.device)
    return torch.where(greedy, logits.argmax(-1), drawn.to(logits.device)), logprobs


def _filter(logprobs: Tensor, s: Sampling) -> Tensor:
    probs, order = logprobs.exp().sort(descending=True)
    probs *= probs >= s.min_p * probs[0]  # indexing by a mask would wait for the GPU
    if s.top_k > 0:
        probs[s.top_k :] = 0
    probs *= probs.cumsum(0) - probs < s.top_p * probs.sum()
    return logprobs.masked_fill(probs.scatter(0, order, probs) == 0, -torch.inf).log_softmax(-1)
