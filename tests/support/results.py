"""Benchmarks keep their figures in data/runs/, each with the command and the machine that made it."""

import json
import os
import platform
import sys
from pathlib import Path
from statistics import mean

from lorakit.local import toy
from lorakit.runfolder import METRICS, read_rows
from lorakit.task.data import load_problems

from . import ROOT


def columns(out, *names):
    """Some of a run's metrics, one list a name, to four digits."""
    rows = read_rows(out / METRICS)
    return {name: [row.get(name) and float(f"{row[name]:.4g}") for row in rows] for name in names}


def held_out(adapter=None, samples=4):
    """The toy model's score on sums that it has never seen."""
    from lorakit.task.evaluate import load_policy, pass_rates  # most benchmarks need no torch

    rates = pass_rates(*load_policy(toy.MODEL, adapter), load_problems(toy.HELD_OUT), samples=samples)
    return round(mean(rates), 3)


def made_by(gpu="no GPU"):
    script = Path(sys.argv[0]).resolve().relative_to(ROOT).as_posix()
    return {
        "kind": "measured",
        "command": " ".join(["python", script, *sys.argv[1:]]),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {gpu}",
    }


def save(name, figures, gpu="no GPU"):
    rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in (made_by(gpu) | figures).items())
    (ROOT / "data" / "runs" / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")
