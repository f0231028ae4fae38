"""Races to a reward of 0.8 on the toy task, at 32 samples a step and one learning rate. A run ends at the line."""

import argparse
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from lorakit.runfolder import read_rows, read_run
from support import ROOT
from support.commands import run_arguments
from support.results import held_out, save

GOAL, WINDOW, MOST_STEPS, CHECKPOINT_EVERY = 0.8, 10, 150, 5
SLOW = {"token_time_s": 0.010}  # a step's rollouts then take about as long as its training


def synchronous(out, seed):
    return [ROOT / "tests/support/synchronous.py", out, MOST_STEPS, seed]


def kit(preset, program=("-m", "lorasync"), **settings):
    settings |= {"steps": MOST_STEPS, "checkpoint_every": CHECKPOINT_EVERY, "keep_rollouts": "all"}
    return lambda out, seed: [*program, *run_arguments(out, preset, seed=seed, **settings)]


RACES = {  # each with its number of seeds
    "race": (
        5,
        {
            "synchronous": synchronous,
            "laptop": kit("laptop"),
            "fresh": kit("fresh"),
            "fresh, late bucket": kit("fresh", bucket_lag_s=2.5),
        },
    ),
    "slow": (
        3,
        {
            "taking turns": kit("fresh", [ROOT / "tests/support/taking_turns.py"], sync="overlap", **SLOW),
            "fresh": kit("fresh", **SLOW),
        },
    ),
    "age": (2, {f"lookahead={n}": kit("fresh", lookahead=n, max_staleness=24, queue_size=512) for n in (4, 16)}),
}


def to_the_line(command):
    """Each step's reward, and its end in seconds from the command."""
    started, rewards, seconds = time.monotonic(), [], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-u", *map(str, command)], **pipes) as process:
        for line in process.stdout:
            if step := re.match(r"step +\d+/\d+  reward (\S+)", line):
                rewards.append(float(step[1]))
                seconds.append(round(time.monotonic() - started, 2))
                if len(rewards) >= WINDOW and mean(rewards[-WINDOW:]) > GOAL:
                    process.send_signal(signal.SIGINT)
                    process.communicate()
                    return {"steps": len(rewards), "rewards": rewards, "seconds": seconds}
    raise RuntimeError(f"{command} ended after {len(rewards)} steps, short of the goal")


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
    }
    return {name: round(value, 3) for name, value in figures.items()}


def held_out_scores(out, steps):
    """By step, up to the first checkpoint that passes the goal. The base model scores 0.46."""
    scores = {}
    for step in range(2 * CHECKPOINT_EVERY, steps, CHECKPOINT_EVERY):
        scores[step] = held_out(out / f"checkpoint-{step}", samples=2)
        if scores[step] > GOAL:
            break
    return scores


def one(command, seed, scored):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        result = to_the_line(command(out, seed))
        if command is not synchronous:
            result |= freshness(out, result["steps"])
        return result | ({"held_out": held_out_scores(out, result["steps"])} if scored else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=RACES)
    what = parser.parse_args().what
    seeds, arms = RACES[what]
    results = {name: [] for name in arms}
    for seed in range(seeds):
        for name, command in arms.items():
            result = one(command, seed, scored=what == "race")
            results[name].append(result)
            print(name, result | {"rewards": "...", "seconds": result["seconds"][:: result["steps"] - 1]}, flush=True)
    save(f"fresh-{what}", results)
