"""Short runs built to have each bottleneck, and others to test a model of step time on. Kept as trimmed run folders.

The replicas take 30 ms a token and sleep for most of it. So, like rented machines, they leave the trainer's CPU alone.
"""

import json
import shutil
import tempfile
from pathlib import Path

from lorakit.launch import load_recipe, run
from lorakit.runfolder import read_rows, read_run, write_json
from support import ROOT
from support.results import made_by

COMMON = {"steps": 25, "token_time_s": 0.03, "learning_rate": 1e-3}
LATE = {"bucket_lag_s": 2.5}
RUNS = {
    "trainer-bound": {"in_flight": 128},
    "capped": {"in_flight": 24},
    "generation-bound": {"in_flight": 64, "max_num_seqs": 12},
    "sync-bound": {"in_flight": 128, "sync": "pause", **LATE},
    "three-replicas": {"in_flight": 40, "replicas": 3},
    "one-small-replica": {"in_flight": 48, "replicas": 1, "max_num_seqs": 32},
    "double-batch": {"in_flight": 160, "accumulation": 16},
    "late-overlap": {"in_flight": 32, "sync": "overlap", **LATE},
    "late-pause": {"in_flight": 48, "sync": "pause", "sync_every": 8, **LATE},
    "late-background": {"in_flight": 128, "sync": "background", **LATE},
}
KEPT = ("step", "time", "reward", "ratio", "kl", "perf/", "sample/", "rollout/", "completions/mean", "batch/samples")


def keep(source, target):
    shutil.rmtree(target, ignore_errors=True)
    write_json(target / "run.json", read_run(source) | made_by())
    for name in ("metrics.jsonl", "replicas.jsonl", "sync.jsonl"):
        rows = read_rows(source / name)
        if name == "metrics.jsonl":
            rows = [
                {k: v and round(v, 6) for k, v in row.items() if k.startswith(KEPT) and "mfu" not in k} for row in rows
            ]
        rows = [row for row in rows if row.get("event") in (None, "published", "barred")]
        (target / name).write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


if __name__ == "__main__":
    for name, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            run(load_recipe(**COMMON | settings), folder)
            keep(Path(folder), ROOT / "data/runs/bottlenecks" / name)
