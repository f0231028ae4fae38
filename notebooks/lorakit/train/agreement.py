"""On the same weights, the trainer and the sampler must give a token the same probability.

They have the same weights on the first step of every attempt, so one number then tests the model, the kernels, the
device and the replicas at once. That number is the gap: the mean change in the sampled tokens' log odds.
"""

import math
from typing import Any

import torch

from ..errors import RunError
from ..recipe import Recipe

# The largest gap that rounding explains, at temperature 1. docs/benchmarks.md has the measurements.
FLOAT32_LIMIT = 0.01
HALF_PRECISION_LIMIT = 0.5  # nine times SmolLM2's gap, since a model with larger logits rounds them more coarsely
QUANTISED_LIMIT = 1.0
_QUANTISING_FLAGS = ("--quantization", "-q", "--kv-cache-dtype")
_LEAST_DOUBT = 2.0  # added to the divisor, so that a few tokens cannot stop a run by chance


def moved_and_doubt(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """To first order, a probability p moves by its doubt, p(1 - p), times the change in its log odds."""
    middle = (ours + theirs) / 2
    return (ours - theirs).abs(), middle * (1 - middle)


class Agreement:
    """`add` the first step's tokens on every rank, and then `check` before the optimiser moves the weights."""

    def __init__(self, recipe: Recipe, args: Any) -> None:
        self._recipe = recipe
        self._limit = gap_limit(recipe, trains_in_float32=args.use_cpu and args.dtype == "float32")
        self._sums = torch.zeros(2, device=args.device)

    def add(self, logprobs: torch.Tensor, sampled_logprobs: torch.Tensor) -> None:
        ours, theirs = logprobs.float().exp(), sampled_logprobs.exp()
        # A sampler that truncates divides each probability by the share that it kept. Undo as much as it may have.
        untruncated = ours.clamp(min=theirs * _least_kept(self._recipe), max=theirs)
        self._sums += torch.stack(moved_and_doubt(ours, untruncated)).sum(-1)

    def check(self, accelerator: Any) -> dict[str, float]:
        """Raises if the gap is over the limit. Returns both, as metrics."""
        moved, doubt = accelerator.reduce(self._sums, reduction="sum").tolist()
        gap = moved / (doubt + _LEAST_DOUBT)
        if gap > self._limit:
            raise RunError(
                "On the same weights, the trainer and the replicas give the sampled tokens different probabilities: "
                f"their log odds differ by {gap:.2g}, and rounding explains {self._limit:.2g} at most. The run "
                f"would train on wrong ones, so it was stopped before its first update. {_likely_cause(self._recipe)}"
            )
        return {"first_step/gap": gap, "first_step/limit": self._limit}


def gap_limit(recipe: Recipe, trains_in_float32: bool) -> float:
    if "repetition_penalty" in recipe.sampling:  # it moves probabilities both ways, by any amount
        return math.inf
    if any(flag.partition("=")[0].replace("_", "-") in _QUANTISING_FLAGS for flag in recipe.vllm_args):
        limit = QUANTISED_LIMIT
    elif trains_in_float32 and recipe.engine == "embedded" and not recipe.replica_urls:
        limit = FLOAT32_LIMIT
    else:
        limit = HALF_PRECISION_LIMIT
    return limit / min(1, recipe.temperature)  # the logits' errors are divided by it too


def _least_kept(recipe: Recipe) -> float:
    """The smallest share of the probability that the recipe's sampling may keep."""
    sampling = recipe.sampling
    if sampling.get("top_k", 0) > 0 or sampling.get("min_p"):
        return 0.0
    return sampling.get("top_p", 1.0)


def _likely_cause(recipe: Recipe) -> str:
    if recipe.replica_urls:
        return (
            f"Check that the servers of replica_urls hold the weights of {recipe.model}, and were started with "
            "--logprobs-mode processed_logprobs and --generation-config vllm."
        )
    suspects = [f"{key}=false" for key in ("fast_step", "share_prompts") if getattr(recipe, key)]
    if recipe.device == "cuda" and recipe.attention != "sdpa":
        suspects.append("attention=sdpa")
    if recipe.vllm_args:
        suspects.append("no vllm_args")
    if recipe.backend == "local" and recipe.device != "cpu":
        suspects.append("device=cpu")
    cause = f"One of the two computes {recipe.model} wrongly here, or with another adapter."
    return f"{cause} To find which part, try {', then '.join([*suspects, 'another model'])}."
