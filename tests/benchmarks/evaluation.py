"""What evaluating every 20 steps adds to the steps' time, and whether its scores are PEFT's own. Linux only.

The replica is held to the last core, so that it leaves the trainer's alone.
"""

import math
import os
import tempfile
from pathlib import Path
from statistics import mean

from lorasync.launch import evaluate_run, load_recipe, replicas, run
from lorasync.launch.services import TOKEN_ENV
from lorasync.runfolder import read_rows
from support.results import save

EVALUATING = {"eval_dataset": "toy", "eval_every": 20, "eval_samples": 1}
SEEDS = range(2)


def quiet(_):
    pass


def steps_s(out, **settings):
    rows = read_rows(run(load_recipe(checkpoint_every=20, **settings), out, say=quiet) / "metrics.jsonl")
    return round(rows[-1]["time"] - rows[0]["time"], 2)


def agreement(out, seed):
    served = read_rows(out / "eval.jsonl")
    adapters = ["base", *(f"checkpoint-{row['step']}" for row in served[1:])]
    in_process = evaluate_run(out, adapters=adapters, say=quiet, seed=seed)
    return [
        {
            "step": ours["step"],
            "replicas": round(ours["reward"], 4),
            "peft": round(theirs["reward"], 4),
            "standard_errors_apart": round(
                (ours["reward"] - theirs["reward"]) / math.hypot(ours["reward_se"], theirs["reward_se"]), 2
            ),
        }
        for ours, theirs in zip(served, in_process, strict=True)
    ]


if __name__ == "__main__":
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as folder:
        os.sched_setaffinity(0, {max(cores)})
        with replicas(load_recipe(replicas=1, **EVALUATING), folder) as fleet:
            os.sched_setaffinity(0, cores)
            own = {"replica_urls": fleet.gateways, "replica_token_env": TOKEN_ENV}
            times = {"without": [], "with": []}
            for seed in SEEDS:
                times["without"].append(steps_s(Path(folder, f"without-{seed}"), seed=seed, **own))
                times["with"].append(steps_s(Path(folder, f"with-{seed}"), seed=seed, **own, **EVALUATING))
                print(times, flush=True)
        scores = [row for seed in SEEDS for row in agreement(Path(folder, f"with-{seed}"), seed)]
    added = round(mean(times["with"]) / mean(times["without"]) - 1, 3)
    print(added, *scores, sep="\n")
    save("evaluation", {"steps_s": times, "added_share": added, "scores": scores})
