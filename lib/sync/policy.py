"""The policy check: does a replica really apply the adapter that it says it loaded?

Each replica scores one fixed text with the adapter and without. The gap between the two is the adapter's effect there.
"""

import asyncio
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import msgspec

from .replica import Replica, Trouble

K = TypeVar("K", bound=Hashable)

TEXT = "What is 478+365? 8+5=13, 7+6+1=14, so \\boxed{843}. Hence the answer follows."
TIMEOUT_S = 5.0

# A gap below this may be rounding that depends on the batch, and is no evidence of an adapter. See docs/benchmarks.md.
NOISE_FLOAT32 = 1e-4
NOISE_16_BIT = 0.08


class Probe(NamedTuple):
    gap: float  # mean absolute difference of the log-probabilities, in nats a token
    noise: float


class Verdict(NamedTuple):
    sure: bool
    reason: str


class _Logprob(msgspec.Struct):
    logprob: float


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[str, _Logprob] | None]


class _Scored(msgspec.Struct):
    choices: tuple[_Choice]


def noise_floor(dtype: str) -> float:
    return NOISE_FLOAT32 if dtype.endswith("float32") else NOISE_16_BIT


async def probe(replica: Replica, name: str, dtype: str) -> Probe:
    # Sent together, the two tend to share a batch and so its rounding.
    adapted, base = await asyncio.gather(_score(replica, name), _score(replica, next(iter(replica.listed))))
    if not base or len(adapted) != len(base):
        raise Trouble("it returned no prompt log-probabilities")
    return Probe(sum(abs(a - b) for a, b in zip(adapted, base, strict=True)) / len(base), noise_floor(dtype))


async def _score(replica: Replica, model: str) -> list[float]:
    body = {"model": model, "prompt": TEXT, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
    (choice,) = (await replica.json("POST", "/v1/completions", _Scored, body, TIMEOUT_S)).choices
    return [next(iter(position.values())).logprob for position in choice.prompt_logprobs if position]


def judge(probes: Mapping[K, Probe]) -> dict[K, Verdict]:
    """The replicas under suspicion. One witness is enough, so two replicas need no majority."""
    witness = max(probes, key=lambda key: probes[key].gap - probes[key].noise, default=None)
    if witness is None or probes[witness].gap <= probes[witness].noise:
        return {}  # an untrained adapter is the base model everywhere
    effect = probes[witness].gap
    elsewhere = f"while on {witness} it moves log-probabilities by {effect:.2g}"
    verdicts = {}
    for key, (gap, noise) in probes.items():
        if gap == 0:
            verdicts[key] = Verdict(True, f"answers exactly as the base model, {elsewhere}")
        elif effect - gap > max(effect / 2, noise):
            verdicts[key] = Verdict(False, f"differs from the base model by only {gap:.2g}, {elsewhere}")
    return verdicts
