"""The figures of an evaluation, from each problem's tries."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from ..errors import RunError
from .calls import _timed
from .chat import BROKEN_OFF, Conversation
from .replies import as_text
from .reward import score
from .user_reward import total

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


def grade(
    reward: Callable[..., Any], problem: Mapping[str, Any], talks: Sequence[Conversation], solved_by: str = ""
) -> list[Try]:
    """An environment's reward is added to the others. The first reward says what is solved, unless one is named."""

    def of_these_talks(**columns: Any) -> Any:
        columns["prompts"] = [talk.prompt for talk in talks]  # an environment may open each one differently
        if hasattr(reward, "label"):  # a recipe's; any other function gets only what TRL would pass
            columns.setdefault("completion_texts", [talk.written for talk in talks])
        return reward(**columns)

    values = score(of_these_talks, problem, [talk.completion for talk in talks], [talk.ids for talk in talks])
    parts = getattr(reward, "parts", {getattr(reward, "__name__", "reward"): values})
    tries = []
    for number, talk in enumerate(talks):
        each = {name: part[number] for name, part in parts.items()} | talk.own_rewards
        value = total([values[number], *talk.own_rewards.values()])
        judges = each | {"total": value, "environment": total(list(talk.own_rewards.values()))}
        deciding = judges.get(solved_by, next(iter(judges.values())))
        one = Try(as_text(talk.completion), value, len(talk.ids), talk.ending, talk.replica)
        is_a_sum = len(each) > 1 or hasattr(reward, "parts")
        tries.append(one._replace(rewards=each if is_a_sum else None, right=(deciding or 0) >= SOLVED))
    return tries


async def _grade_in_time(reward: Any, problem: Mapping[str, Any], talks: Sequence[Conversation], by: str) -> list[Try]:
    return await _timed(f"reward={reward.label}", lambda: grade(reward, problem, talks, by))


def pass_at_k(tries: int, solved: int, k: int) -> float:
    """The chance that k fresh tries hold a right one. Unbiased (Chen et al., 2021), unlike 1 - (1 - rate)^k."""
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
    """What eval.jsonl and `lorasync eval` record. With `per_problem`, two scores can be compared in pairs."""
    per_problem = [_mean_reward(group) for group in groups]
    return summarise(groups) | {"temperature": temperature, "per_problem": per_problem}


def is_reliable(row: Mapping[str, Any]) -> bool:
    """Whether an evaluation may decide anything. A row of any release can be judged."""
    return row.get("reliable", row.get("unscored", 0) <= MOST_UNSCORED)


def _mean_reward(group: Sequence[Try]) -> float | None:
    rewards = [one.reward for one in group if one.reward is not None]
    return fmean(rewards) if rewards else None


def _each_reward(tries: Sequence[Try]) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in (part for one in tries for part in (one.rewards or {}).items()):
        if value is not None:
            values[f"rewards/{name}"].append(value)
    return {name: fmean(scored) for name, scored in values.items()}


def describe(row: dict[str, Any]) -> str:
    error = "" if row["reward_se"] is None else f" ± {row['reward_se']:.3f}"
    most = f"pass@{row['samples']}"
    replies = f"{row['length']:.0f} tokens, {row['cut_off']:.0%} cut off"
    line = f"reward {row['reward']:.3f}{error}  {most} {row[most]:.3f}  {replies}"
    if row["unscored"]:
        line += f", {row['unscored']:.0%} unscored"
    return line if is_reliable(row) else f"{line}: UNRELIABLE, so it decides nothing"
