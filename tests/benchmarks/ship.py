"""Notebook 13's whole run on three seeds, and supervised training alone on the same examples.

`--only` repeats one of the two, and keeps the other's results. `--out DIR` keeps the runs, as export.py needs.
The model is already downloaded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lorakit import launch
from lorakit.launch.scoring import try_in_this_process
from lorakit.launch.task import load_task
from lorakit.runfolder import EVAL, EVAL_ROLLOUTS, METRICS, read_rows
from lorakit.task.scores import summarise
from lorakit.train.cpu_step import speed_up_layers
from support import ROOT
from support.notebooks import cells_of
from support.results import save

SEEDS = range(3)
LENGTHS = (6, 12, 24, 48)  # of supervised training, in steps. Six show each example once
PROBLEMS_TRIED = 32  # for the share of groups with a signal


def notebook(seed, out):
    """The names of the notebook's cells that are tagged `benchmark`, so that this measures the very same code."""
    names = {}
    for cell in cells_of("13_ship_a_model"):
        tags = cell.metadata.get("tags", [])
        if {"parameters", "benchmark"} & set(tags):
            exec(cell.source, names)
            names |= {"SEED": seed, "WHOLE": True, "OUT_DIR": out}
    return names


def train(seed, out):
    names = notebook(seed, out)
    names["warm_start"](names["WARM_STEPS"], out / "warm")
    launch.run(names["my_recipe"](init_adapter=out / "warm"), out / "run")


def timed(seed, out):
    """In a new process, so that the time includes the imports."""
    started = time.monotonic()
    subprocess.run([sys.executable, __file__, "--seed", str(seed), "--out", out], check=True)
    return {"seconds": round(time.monotonic() - started)} | figures_of(out / "run")


def figures_of(run):
    first, last = read_rows(run / EVAL)
    replies = {(row["step"], row["problem"]): row for row in read_rows(run / EVAL_ROLLOUTS)}
    pairs = [(row, replies[last["step"], problem]) for (step, problem), row in replies.items() if not step]
    mended = [
        [before["prompt"].rpartition("user: ")[2], before["completion"], after["completion"]]
        for before, after in pairs
        if after["reward"] and not before["reward"]
    ]
    return {
        "warm_start": round(first["reward"], 3),
        "after_rl": round(last["reward"], 3),
        "after_rl_se": round(last["reward_se"], 3),
        "reward": [round(row["reward"], 3) for row in read_rows(run / METRICS)],
        "mended": mended[:4],
    }


def supervised(seed, out, lengths=LENGTHS, **changes):
    """At a constant learning rate, each checkpoint is what a shorter training would have given."""
    names = notebook(seed, out)
    plain_trainer = names["SFTTrainer"]

    def quicker_trainer(*arguments, **options):  # with the same gradients. This part is not timed
        trainer = plain_trainer(*arguments, **options)
        speed_up_layers(trainer.model)
        return trainer

    names |= {"SET": changes, "SFTTrainer": quicker_trainer}
    recipe = names["my_recipe"]()
    trainer = names["warm_start"](max(lengths), out / "supervised", save_strategy="steps", save_steps=min(lengths))
    losses = {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row}
    quiet = {"say": lambda _: None}
    held_out = load_task(recipe.held_out, **quiet)
    rows = []
    for steps in lengths:
        adapter = out / f"supervised/checkpoint-{steps}"
        row = {"seed": seed, "rank": recipe.rank, "steps": steps, "loss": round(losses[steps], 4)}
        groups = try_in_this_process(recipe.held_out, held_out, recipe.model, adapter, samples=1)
        row["right"] = round(summarise(groups)["reward"], 3)
        if not seed and not changes:
            from_it = names["my_recipe"](init_adapter=adapter)  # which is tried on training problems
            row["signal"] = launch.try_recipe(from_it, problems=PROBLEMS_TRIED, **quiet)["signal"]
        print(row, flush=True)
        rows.append(row)
    return rows


def baseline(out):
    rows = supervised(0, out / "0")
    for seed in SEEDS[1:]:
        rows += supervised(seed, out / str(seed), LENGTHS[-2:])
    for seed in SEEDS:
        rows += supervised(seed, out / f"wide-{seed}", LENGTHS[-1:], rank=16, alpha=16)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["seeds", "supervised"])
    parser.add_argument("--out", type=Path)
    parser.add_argument("--seed", type=int, help="train this one alone, and store nothing")
    args = parser.parse_args()
    del sys.argv[1:]  # the stored command names no folder of this machine
    with tempfile.TemporaryDirectory() as scratch:
        out = (args.out or Path(scratch)).resolve()
        if args.seed is not None:
            train(args.seed, out)
            sys.exit()
        results = {}
        if args.only != "supervised":
            results["seeds"] = [timed(seed, out / str(seed)) for seed in SEEDS]
        if args.only != "seeds":
            results["supervised"] = baseline(out)
        stored = ROOT / "data/runs/ship.json"
        earlier = json.loads(stored.read_text()) if stored.exists() else {}
        save("ship", earlier | results)
