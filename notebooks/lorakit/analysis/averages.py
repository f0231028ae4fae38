"""Means over steps. Steps differ in size, so each counts by the rollouts behind its figure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

LENGTH = "completions/mean_length"
CUT_OFF = "completions/clipped_ratio"
NO_ADVANTAGE = "batch/equal_reward_frac"
ROLLOUTS = "count/rollouts"  # a row that has it describes exactly the rollouts of its step
SAMPLES = "batch/samples_per_step"  # TRL's own count


class Stretch(NamedTuple):
    """A metric's mean over some steps."""

    mean: float
    first: int
    last: int

    @property
    def steps(self) -> str:
        return f"step {self.last}" if self.first == self.last else f"steps {self.first} to {self.last}"


def weights(metrics: pd.DataFrame, name: str) -> pd.Series:
    """What each step's figure is a mean of: so many rollouts, or the step itself for a figure such as its time."""
    of_rollouts = name in ("reward", LENGTH, CUT_OFF, NO_ADVANTAGE) or name.startswith("rewards/")
    best_first = [f"count/{name}", ROLLOUTS, SAMPLES] if of_rollouts else []
    counts = pd.Series(float("nan"), metrics.index)
    for column in best_first:
        if column in metrics:
            counts = counts.fillna(metrics[column].where(metrics[column] > 0))
    return counts.fillna(counts.mean()).fillna(1.0)


def mean_over(metrics: pd.DataFrame, name: str, steps: pd.Index) -> Stretch:
    """`steps` must be steps that logged the metric."""
    counts = weights(metrics, name).loc[steps]
    mean = (metrics[name].loc[steps] * counts).sum() / counts.sum()
    return Stretch(float(mean), int(steps[0]), int(steps[-1]))


def ends(metrics: pd.DataFrame, name: str) -> tuple[Stretch, Stretch] | None:
    """The first and the last tenth of the steps that logged a metric, or None if no step did.

    A short run gives three steps to each end, or fewer if the two would overlap.
    """
    steps = metrics[name].dropna().index if name in metrics else []
    if not len(steps):
        return None
    half = max(1, len(steps) // 2)
    size = min(max(3, len(steps) // 10), half)
    return mean_over(metrics, name, steps[:size]), mean_over(metrics, name, steps[-size:])


def beside(metrics: pd.DataFrame, name: str, stretches: Iterable[Stretch]) -> list[Stretch]:
    """A metric's means over the steps of another's stretches. Empty if one of them never logged it."""
    logged = metrics[name].dropna() if name in metrics else pd.Series()
    parts = [logged.loc[stretch.first : stretch.last].index for stretch in stretches]
    return [mean_over(metrics, name, steps) for steps in parts] if all(map(len, parts)) else []


def recounted(metrics: pd.DataFrame, rollouts: Iterable[Mapping[str, Any]], all_kept: bool) -> pd.DataFrame:
    """The metrics, with TRL's own figures on rollouts replaced at each step whose rollouts were all recorded.

    TRL counts a reply when it is generated or fetched, which may be steps before it is trained on.
    """
    trls_own = metrics.reindex(columns=[ROLLOUTS, SAMPLES])
    sizes = trls_own[SAMPLES][trls_own[ROLLOUTS].isna()].dropna()
    if sizes.empty:
        return metrics

    totals: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for rollout in rollouts:
        for name, value in _figures(rollout).items():
            totals[rollout["step"]][name] += value
            counts[rollout["step"]][name] += 1

    rows = {}
    for step, size in sizes.items():
        count = counts[step]
        if count[LENGTH] and (all_kept or count[LENGTH] == size):
            rows[step] = {name: total / count[name] for name, total in totals[step].items()}
            rows[step] |= {f"count/{name}": count[name] for name in count if name.startswith("reward")}
            rows[step][ROLLOUTS] = count[LENGTH]
    if not rows:
        return metrics
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("step").combine_first(metrics)


def _figures(rollout: Mapping[str, Any]) -> dict[str, float]:
    figures: dict[str, Any] = {
        "reward": rollout.get("reward"),
        LENGTH: rollout.get("tokens"),
        CUT_OFF: rollout.get("finish_reason") == "length",
    }
    for name, value in (rollout.get("rewards") or {}).items():
        figures[f"rewards/{name}"] = value
    return {name: value for name, value in figures.items() if pd.notna(value)}
