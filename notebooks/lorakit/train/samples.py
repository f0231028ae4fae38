"""Follows each sample into the step that trains on it. That step's metrics and rollouts.jsonl come from the same rows.

TRL's own figures would differ: it counts lengths when a reply is generated, collates a micro-batch ahead of the step,
and averages micro-batches of any size alike.
"""

import math
from collections import Counter, defaultdict, deque
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from .. import runfolder
from ..task.chat import BROKEN_OFF

Row = dict[str, Any]


class Origin(NamedTuple):
    """Who generated a rollout. `replica` is None if several did, or if the server is not this kit's proxy."""

    replica: int | None
    version: int  # the oldest, if a sync came between two turns


class Label(dict[str, float]):
    """What the worker says of a sample. It travels as `metrics`, the one field that TRL hands on as it is.

    A rollout may fork into several samples. Only the first has its `row` of rollouts.jsonl, so it counts once.
    """

    def __init__(self, origin: Origin, row: Row | None = None) -> None:
        super().__init__()
        self.origin, self.row = origin, row
        if row:  # for Trackio's traces
            self["reward"] = math.nan if row["reward"] is None else row["reward"]


class TrainedSamples:
    """Tell it when a micro-batch is `collated` and when it is `trained`, and then `end_step`.

    Only the first rank collates, so on the others it stays empty.
    """

    def __init__(self, file: Path, keep: int | Literal["all"]) -> None:
        self._file = file
        self._most_kept = None if keep == "all" else keep
        self._waiting: deque[list[Row]] = deque()
        self._this_step: list[Row] = []
        self._kept_groups: set[int] = set()
        self.groups: set[int] = set()  # that this attempt has trained on

    def collated(self, samples: list[Row]) -> None:
        self._waiting.append(samples)

    def trained(self) -> None:
        if self._waiting:
            self._this_step += self._waiting.popleft()

    def end_step(self, step: int, version: int) -> dict[str, float]:
        """Write the step's rollouts, and return its figures. `version` is the trainer's when the step began."""
        samples, self._this_step = self._this_step, []
        if not samples:
            return {}
        rows = [sample["metrics"].row for sample in samples if sample["metrics"].row]
        new_groups = self._write(step, rows)
        return {"batch/groups_per_step": new_groups} | _sample_figures(samples, version) | rollout_figures(rows)

    def _write(self, step: int, rows: list[Row]) -> int:
        """Keep the first groups that begin in this step, and the rest of one that an earlier step kept."""
        groups = defaultdict(list)
        for row in rows:
            groups[row["group"]].append({"step": step, **row})
        new_groups = sorted(groups.keys() - self.groups)
        self.groups.update(new_groups)
        self._kept_groups.update(new_groups[: self._most_kept])
        if kept := [row for group in sorted(groups.keys() & self._kept_groups) for row in groups[group]]:
            runfolder.append_rows(self._file, kept)
        return len(new_groups)


def rollout_figures(rows: list[Row]) -> dict[str, float]:
    """The metrics on rewards, lengths and endings. Each `count/` is the number of rollouts behind a mean."""
    figures: dict[str, float] = {"count/rollouts": len(rows)}
    if not rows:  # the step held only later forks of one rollout
        return figures
    rewards = defaultdict(list)
    for row in rows:
        rewards["reward"].append(row["reward"])
        for name, value in row["rewards"].items():
            rewards[f"rewards/{name}"].append(value)
    for name, values in rewards.items():
        figures[name] = _mean(values)
        figures[f"count/{name}"] = len(values) - values.count(None)
    figures["reward_std"] = _mean([row["reward_std"] for row in rows])
    figures["batch/equal_reward_frac"] = fmean(row["advantage"] == 0 for row in rows)

    lengths = [row["tokens"] for row in rows]
    figures["completions/mean_length"] = fmean(lengths)
    figures["completions/min_length"] = min(lengths)
    figures["completions/max_length"] = max(lengths)
    endings = Counter(row["finish_reason"] for row in rows)
    figures["completions/clipped_ratio"] = endings["length"] / len(rows)
    for ending in endings.keys() & BROKEN_OFF:
        figures[f"rollout/ended_by_{ending}_total"] = endings[ending]

    if with_tools := [row for row in rows if "calls" in row]:
        figures["tools/call_frequency"] = fmean(row["calls"] for row in with_tools)
        figures["tools/failure_frequency"] = fmean(row["failed_calls"] / max(1, row["calls"]) for row in with_tools)
    return figures


def _sample_figures(samples: list[Row], version: int) -> dict[str, float]:
    forwarded = [len(sample["input_ids"]) for sample in samples]
    figures = {
        "sample/forwarded_tokens_mean": fmean(forwarded),
        "sample/forwarded_tokens_max": max(forwarded),
        "sample/trained_tokens_mean": fmean(sum(sample["completion_mask"]) for sample in samples),
    }
    ages = defaultdict(list)
    for origin in (sample["metrics"].origin for sample in samples):
        if origin.replica is not None:
            ages[origin.replica].append(version - origin.version)
    return figures | {f"staleness/replica_{replica}": fmean(each) for replica, each in ages.items()}


def _mean(values: list[float | None]) -> float:
    """Of those that are not None. TRL logs NaN as null."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan
