"""Runs in which replica 1 serves the base model under every adapter's name, without the policy check and with it."""

import tempfile
from pathlib import Path

from lorakit.launch import load_recipe, start
from lorakit.runfolder import read_rows
from support.results import columns, held_out, save


def one(policy_check):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        with start(load_recipe(steps=100, policy_check=policy_check), out) as running:
            running.replicas.wait()
            running.replicas.inject(1, {"kind": "base_model", "path": "/v1/completions"})
            list(running)
        barred = [event["name"] for event in read_rows(out / "sync.jsonl") if event["event"] == "barred"]
        metrics = columns(out, "reward", "ratio", "kl", "sample/staleness_mean")
        return {"barred": barred, "held_out": held_out(out / "final-adapter"), "metrics": metrics}


if __name__ == "__main__":
    save("sabotage", {"unchecked": one(policy_check=False), "checked": one(policy_check=True)})
