"""A run's report as one HTML file that needs no network. This gathers the data, and page.html draws it."""

import html
import json
import math
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from .. import runfolder
from ..task.chat import BROKEN_OFF
from ._sweep import compare, settings
from .runs import Run, _rows
from .verdicts import Verdict

SAMPLE_KB = 8000
MOST_POINTS = 500
DRAWN = re.compile(
    r"reward|rewards/.*|kl|logp_difference|entropy|shift/replica_\d+|batch/(equal_reward_frac|groups_per_step)"
    r"|completions/(mean_length|clipped_ratio)|sample/staleness_mean|perf/(step|fwd_bwd|rollout_wait)_s|tools/.*frequency"
)

Row = dict[str, Any]


def page(runs: Sequence[Run], verdicts: Sequence[list[Verdict]], sample_kb: float = SAMPLE_KB) -> str:
    """`sample_kb` is about how much recorded text the page holds, for all the runs together."""
    return _page(runs, verdicts, sample_kb, "", [])


def _page(runs: Sequence[Run], found: Sequence[list[Verdict]], sample_kb: float, text: str, notes: list[str]) -> str:
    """`text` shows where scripts cannot run, and `notes` below the table."""
    shown = [_run(run, verdicts, 1000 * sample_kb / len(runs)) for run, verdicts in zip(runs, found, strict=True)]
    data = dict(runs=shown, settings=settings(runs), rows=[*compare(runs).items()], notes=notes, brokenOff=BROKEN_OFF)
    # With no "<" left in the data, nothing that a model wrote can end the script.
    script = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return template.replace("{/* the data */}", script).replace("<!-- the text -->", html.escape(text))


def _run(run: Run, verdicts: list[Verdict], room: float) -> Row:
    held_out = _sample(_rows(run.folder, runfolder.EVAL_ROLLOUTS), ["step"], room / 2)
    return {
        "name": run.name,
        "verdicts": [verdict._asdict() for verdict in verdicts],
        "curves": _curves(run.metrics),
        "evaluations": run.evaluations.to_dict("records"),
        "heldOut": held_out,
        "groups": _sample(_rows(run.folder, runfolder.ROLLOUTS), ["step", "group"], room - held_out["size"]),
    }


def _curves(metrics: pd.DataFrame) -> Row:
    """A long run's points are each the mean of several rows, at the last one's step."""
    rows_a_point = math.ceil(len(metrics) / MOST_POINTS)
    point = pd.RangeIndex(len(metrics)) // rows_a_point
    means = metrics[[name for name in metrics if DRAWN.fullmatch(name)]].groupby(point).mean()
    return {
        "steps": metrics.index.to_series().groupby(point).max().tolist(),
        "rowsAPoint": rows_a_point,
        "values": {name: [float(f"{value:.4g}") for value in means[name]] for name in means},
    }


def _sample(rows: Iterable[Row], keys: list[str], room: float) -> Row:
    """Of the batches of rows that agree in `keys`: every nth and the last, with n doubled until they fit.

    It reads the rows once, and never holds much more than `room` characters.
    """
    kept: list[tuple[list[Row], int]] = []
    last, every, total, size = None, 1, 0, 0
    for _, batch in groupby(rows, lambda row: [row.get(key) for key in keys]):
        last = list(batch)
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
