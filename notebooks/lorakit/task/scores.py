"""The figures of an evaluation, from each problem's tries."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from ..errors import RunError
from .chat import BROKEN_OFF

SOLVED = 0.5  # a reward of this much or more
MOST_UNSCORED = 0.5  # the share of replies that a reliable evaluation may leave without a reward


class Try(NamedTuple):
    """One reply to one problem. `reward` is None if the reward could not score it."""

    completion: str
    reward: float | None
    tokens: int
    finish_reason: str
    replica: int | None = None
    rewards: dict[str, float | None] | None = None  # unweighted, if there are several or weights
    right: bool | None = None  # as the deciding reward has it

    @property
    def solved(self) -> bool:
        return (self.reward or 0) >= SOLVED if self.right is None else self.right


def pass_at_k(tries: int, solved: int, k: int) -> float:
    """The chance that k fresh tries hold a right one.

    Unbiased (Chen et al., 2021), unlike 1 - (1 - rate)^k.
    """
    return 1 - math.comb(tries - solved, k) / math.comb(tries, k)


def summarise(groups: Sequence[Sequence[Try]]) -> dict[str, Any]:
    """The figures of a row of eval.jsonl.

    The standard error is over problems, since tries at one problem are not independent.
    """
    per_problem = [_mean_reward(group) for group in groups]
    means = [mean for mean in per_problem if mean is not None]
    if not means:
        raise RunError("The reward returned None for every reply.")
    samples = len(groups[0])
    solved = [sum(one.solved for one in group) for group in groups]
    sizes = sorted({*(2**power for power in range(samples.bit_length())), samples})
    tries = [one for group in groups for one in group]
    row = {
        "reward": fmean(means),
        "reward_se": stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        **{f"pass@{k}": fmean(pass_at_k(samples, count, k) for count in solved) for k in sizes},
        "length": fmean(one.tokens for one in tries),
        "cut_off": fmean(one.finish_reason == "length" for one in tries),
        "broken_off": fmean(one.finish_reason in BROKEN_OFF for one in tries),
        **_each_reward(tries),
        "unscored": fmean(one.reward is None for one in tries),
        "problems": len(groups),
        "samples": samples,
    }
    return row | {"reliable": is_reliable(row)}


def evaluation_row(groups: Sequence[Sequence[Try]], temperature: float) -> dict[str, Any]:
    """What eval.jsonl and `lorasync eval` record.

    With `per_problem`, two scores can be compared in pairs.
    """
    per_problem = [_mean_reward(group) for group in groups]
    terms = _terms([one for group in groups for one in group])
    unscored = {f"unscored/{name}": values.count(None) / len(values) for name, values in terms.items()}
    return summarise(groups) | unscored | {"temperature": temperature, "per_problem": per_problem}


def with_outages_marked(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Evaluations of the same problems, with `reliable` judged by comparing them.

    A reward that is None for a whole group drops out of the sum, which is right where it does not
    apply. So only another evaluation can show a judge's outage: in this one, it scored under half
    as many replies.
    """

    def had_an_outage(row: dict[str, Any], key: str) -> bool:
        most_scored = max(1 - other[key] for other in rows if key in other)
        return 1 - row[key] < (1 - MOST_UNSCORED) * most_scored

    marked = []
    for row in rows:
        outages = [key for key in row if key.startswith("unscored/") and had_an_outage(row, key)]
        marked.append(row | {"reliable": row.get("unscored", 0) <= MOST_UNSCORED and not outages})
    return marked


def is_reliable(row: Mapping[str, Any]) -> bool:
    """Whether an evaluation may decide anything. A row of any release can be judged."""
    return row.get("reliable", row.get("unscored", 0) <= MOST_UNSCORED)


def _mean_reward(group: Sequence[Try]) -> float | None:
    rewards = [one.reward for one in group if one.reward is not None]
    return fmean(rewards) if rewards else None


def _terms(tries: Sequence[Try]) -> dict[str, list[float | None]]:
    values = defaultdict(list)
    for one in tries:
        for name, value in (one.rewards or {}).items():
            values[name].append(value)
    return values


def _each_reward(tries: Sequence[Try]) -> dict[str, float]:
    means = {}
    for name, values in _terms(tries).items():
        if scored := [value for value in values if value is not None]:
            means[f"rewards/{name}"] = fmean(scored)
    return means


def describe(row: dict[str, Any]) -> str:
    error = "" if row["reward_se"] is None else f" ± {row['reward_se']:.3f}"
    most = f"pass@{row['samples']}"
    replies = f"{row['length']:.0f} tokens, {row['cut_off']:.0%} cut off"
    line = f"reward {row['reward']:.3f}{error}  {most} {row[most]:.3f}  {replies}"
    if row["unscored"]:
        line += f", {row['unscored']:.0%} unscored"
    return line if is_reliable(row) else f"{line}: UNRELIABLE, so it decides nothing"
