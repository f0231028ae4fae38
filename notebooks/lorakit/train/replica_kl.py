"""How far each replica's probabilities are from the trainer's. One that serves older weights stands out.

`kl` is TRL's, which a few rare tokens dominate. `shift` is far steadier: the mean change in the sampled tokens' log
odds, in which a token of probability p has the weight p(1 - p). `doubt` is the sum of those weights.
"""

from typing import Any

import torch

from .agreement import moved_and_doubt

MOST_REPLICAS = 256


class ReplicaKl:
    """`add` each micro-batch's sampled tokens, and `take` the figures at the end of the step, on every rank."""

    def __init__(self, device: Any) -> None:
        self._sums = torch.zeros(4, MOST_REPLICAS, device=device)  # kl, moved, doubt and tokens

    def add(self, logprobs: torch.Tensor, sampled_logprobs: torch.Tensor, replicas: torch.Tensor) -> None:
        """`replicas` says who sampled each token, or -1 if that is unknown."""
        known = (replicas >= 0) & (replicas < MOST_REPLICAS)
        log_ratio = logprobs.float() - sampled_logprobs
        moved, doubt = moved_and_doubt(logprobs.float().exp(), sampled_logprobs.exp())
        figures = torch.stack([log_ratio.expm1() - log_ratio, moved, doubt, known.float()])
        self._sums.index_add_(1, replicas.clamp(0, MOST_REPLICAS - 1), figures.where(known, 0))

    def take(self, accelerator: Any) -> dict[str, float]:
        """`kl`, `shift`, `doubt` and `tokens`, each as `NAME/replica_N`."""
        kl, moved, doubt, tokens = accelerator.reduce(self._sums, reduction="sum").tolist()
        self._sums.zero_()
        figures = {}
        for replica, count in enumerate(tokens):
            if count:
                figures[f"kl/replica_{replica}"] = kl[replica] / count
                figures[f"tokens/replica_{replica}"] = count
            if doubt[replica] > 0:
                figures[f"shift/replica_{replica}"] = moved[replica] / doubt[replica]
                figures[f"doubt/replica_{replica}"] = doubt[replica]
        return figures
