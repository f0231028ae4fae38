"""The rivals of a race, each a function from a run folder and a recipe to a command, and the stopwatch."""

import contextlib
import json
import re
import subprocess
import sys
import time
from statistics import mean

import psutil

from lorakit.launch import load_recipe
from lorakit.launch.prepare import prepare
from lorakit.runfolder import read_rows, read_run

from . import ROOT


def synchronous(out, preset, **settings):
    """Its data are checked and shuffled off the clock."""
    prepare(load_recipe(preset, **settings), out, lambda _: None)
    return [ROOT / "tests/support/synchronous.py", out]


def synchronous_with_our_kernels(out, preset, **settings):
    return [*synchronous(out, preset, **settings), "--our-kernels"]


def kit(out, preset, program=("-m", "lorasync"), **settings):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return [*program, "run", preset, "--out", out, *(f"--set={key}={text}" for key, text in texts.items())]


def taking_turns(out, preset, **settings):
    return kit(out, preset, [ROOT / "tests/support/taking_turns.py"], **settings | {"sync": "overlap"})


@contextlib.contextmanager
def frozen(process):
    parent = psutil.Process(process.pid)
    family = [parent, *parent.children(recursive=True)]
    for member in family:
        member.suspend()
    try:
        yield
    finally:
        for member in family:
            member.resume()


def timed_steps(command, enough, confirm=lambda rewards: True):
    """Each step's reward, and its end in seconds from the command, until `enough(rewards)` or the run's end.

    `confirm(rewards)` must agree. It may take long, so the run and its clock stand still meanwhile.
    """
    started, rewards, seconds = time.monotonic(), [], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-u", *map(str, command)], **pipes) as process:
        for line in process.stdout:
            if step := re.match(r"step +\d+/\d+  reward (\S+)", line):
                rewards.append(float(step[1]))
                seconds.append(round(time.monotonic() - started, 2))
                if not enough(rewards):
                    continue
                with frozen(process):
                    is_over = confirm(rewards)
                started = time.monotonic() - seconds[-1]
                if is_over:
                    process.terminate()
                    process.communicate()
                    break
    assert rewards, f"{command} made no step"
    return {"rewards": rewards, "seconds": seconds}


def freshness(out, steps):
    """`wasted` counts the rollouts that were still waiting at the line, beside those that were dropped."""
    rows, sync_every = read_rows(out / "metrics.jsonl")[:steps], read_run(out)["recipe"]["sync_every"]
    trained = [row for row in read_rows(out / "rollouts.jsonl") if row["step"] <= steps]
    made = sum(row["time"] <= rows[-1]["time"] for row in read_rows(out / "routing.jsonl"))
    figures = {
        "age": mean(row["step"] - 1 - (row["version"] - 1) * sync_every for row in trained),
        "wasted": 1 - sum(row["batch/samples_per_step"] for row in rows) / made,
        "dropped": sum(row.get("sample/dropped_stale_total", 0) for row in rows) / made,
        "training_s": mean(row["perf/fwd_bwd_s"] for row in rows[1:]),
        "waiting_s": mean(row["perf/rollout_wait_s"] for row in rows[1:]),
        "clipped": mean(row["clip_ratio/region_mean"] for row in rows),
    }
    return {name: round(value, 3) for name, value in figures.items()}
