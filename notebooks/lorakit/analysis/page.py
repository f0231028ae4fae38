"""A run's report as one HTML file that needs no network. This gathers the data, and page.html draws it."""

import html
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from .. import runfolder
from ..runfolder.older import REWARD_NAMES
from ..task.chat import BROKEN_OFF
from .averages import weights
from .held_out import score_of
from .runs import Run
from .sweep import Sweep
from .verdict import Verdict

SAMPLE_KB = 8000
MOST_POINTS = 500
DRAWN_METRICS = re.compile(
    r"reward|rewards/.*|kl|logp_difference|entropy|shift/replica_\d+|tools/.*frequency"
    r"|batch/(equal_reward_frac|groups_per_step)|completions/(mean_length|clipped_ratio)"
    r"|sample/staleness_mean|perf/(step|fwd_bwd|rollout_wait)_s"
)
DRAWN_SCORES = re.compile(r"step|reward|reward_se|rewards/.*|pass@\d+|length|cut_off")
# Only these fields of a rollout go into the page, so that nothing else in the records can leak.
SHOWN = {
    *("step", "group", "problem", "prompt", "answer", "completion", "reward", "rewards", "advantage"),
    *("tokens", "finish_reason", "version", "replica"),
}

Row = dict[str, Any]


def page(
    sweep: Sweep,
    each: Sequence[list[Verdict]],
    overall: list[Verdict],
    notes: list[str],
    text: str,
    sample_kb: float,
) -> str:
    """`each` has the verdicts on each run, and `overall` those on all. `text` shows where scripts cannot run.

    `sample_kb` is about how much recorded text the page holds, for all the runs together.
    """
    room = 1000 * sample_kb / len(sweep.runs)
    data = {
        "runs": [_run(run, verdicts, room) for run, verdicts in zip(sweep.runs, each, strict=True)],
        "settings": sweep.settings,
        "rows": [{"label": row.label, "places": row.places, "cells": row.cells} for row in sweep.rows],
        "overall": [verdict._asdict() for verdict in overall],
        "notes": notes,
        "brokenOff": BROKEN_OFF,
        "rewardNames": [*REWARD_NAMES.items()],
    }
    # With no "<" left in the data, nothing that a model wrote can end the script.
    script = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return template.replace("{/* the data */}", script).replace("<!-- the text -->", html.escape(text))


def _run(run: Run, verdicts: list[Verdict], room: float) -> Row:
    held_out = _sample(_by_step(run, runfolder.EVAL_ROLLOUTS), room / 2)
    groups = _sample(_by_group(run), room - held_out["size"])
    return {
        "name": run.name,
        "verdicts": [verdict._asdict() for verdict in verdicts],
        "curves": _curves(run.metrics),
        "evaluations": [_evaluation(row) for row in run.evaluations.to_dict("records")],
        "heldOut": held_out,
        "groups": groups,
    }


def _evaluation(row: Row) -> Row:
    drawn = {name: value for name, value in row.items() if DRAWN_SCORES.fullmatch(name)}
    return drawn | {"reliable": score_of(row).reliable}


def _by_step(run: Run, file: str) -> Iterator[list[Row]]:
    for _, rows in groupby(run.rows(file), lambda row: row.get("step")):
        yield [{name: value for name, value in row.items() if name in SHOWN} for row in rows]


def _by_group(run: Run) -> Iterator[list[Row]]:
    for rows in _by_step(run, runfolder.ROLLOUTS):
        groups = defaultdict(list)  # packing may have mixed a step's groups
        for row in rows:
            groups[row.get("group")].append(row)
        yield from groups.values()


def _curves(metrics: pd.DataFrame) -> Row:
    """A long run's points are each the mean of several rows, at the last one's step."""
    rows_a_point = math.ceil(len(metrics) / MOST_POINTS)
    point = pd.RangeIndex(len(metrics)) // rows_a_point
    values, counts = {}, {}
    for name in filter(DRAWN_METRICS.fullmatch, metrics):
        each = weights(metrics, name).where(metrics[name].notna(), 0)
        total = each.groupby(point).sum()
        means = (metrics[name] * each).groupby(point).sum() / total
        values[name] = [float(f"{mean:.4g}") for mean in means]
        counts[name] = [round(count) for count in total]
    return {
        "steps": metrics.index.to_series().groupby(point).max().tolist(),
        "rowsAPoint": rows_a_point,
        "values": values,
        "weights": counts,
    }


def _sample(all_batches: Iterable[list[Row]], room: float) -> Row:
    """Every nth batch and the last, with n doubled until they fit.

    It reads them once, and never holds much more than `room` characters.
    """
    kept: list[tuple[list[Row], int]] = []
    last: list[Row] = []
    every = 1
    total = size = 0
    for last in all_batches:
        if total % every == 0:
            kept.append((last, len(json.dumps(last))))
            size += kept[-1][1]
        total += 1
        while size > room and len(kept) > 1:
            kept, every = kept[::2], every * 2
            size = sum(length for _, length in kept)
    batches = [batch for batch, _ in kept]
    if last and batches[-1] is not last:
        batches.append(last)
    return {"batches": batches, "every": every, "total": total, "size": size}
