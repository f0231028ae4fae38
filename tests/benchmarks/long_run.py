"""Runs of 500 steps with nothing wrong: their curves, and the policy check's false alarms."""

import tempfile
from collections import Counter

from lorakit.launch import load_recipe, run
from lorakit.runfolder import read_rows
from support.results import columns, save


def one(seed):
    with tempfile.TemporaryDirectory() as folder:
        out = run(load_recipe(steps=500, seed=seed), folder)
        events = Counter(event["event"] for event in read_rows(out / "sync.jsonl"))
        print(events, flush=True)
        return {"events": events, "metrics": columns(out, "reward", "ratio", "kl", "entropy", "reward_std")}


if __name__ == "__main__":
    save("long-run", {f"seed {seed}": one(seed) for seed in range(3)})
