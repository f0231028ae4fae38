"""The three sync modes on a bucket that is 2.5 s late, beside a run with no lag: the same 60 steps, three seeds."""

import tempfile
import time
from statistics import mean

from lorakit.launch import load_recipe, run
from lorakit.runfolder import read_rows
from support.results import columns, held_out, save

MODES = {"no lag": {}} | {sync: {"sync": sync, "bucket_lag_s": 2.5} for sync in ("pause", "overlap", "background")}


def timeline(out, rows, steps=range(9, 25)):
    """What the trainer, the sync and the replicas did over a few steps, in seconds from the first of them."""
    start, end = rows[steps[0] - 2]["time"], rows[steps[-1] - 1]["time"]

    def spans(records, length):
        ends = [(record["time"], record[length]) for record in records if record.get(length)]
        return [[round(at - s - start, 2), round(s, 2)] for at, s in ends if at > start and at - s < end]

    routing, loads = read_rows(out / "routing.jsonl"), read_rows(out / "sync.jsonl")
    return {
        "step_ends": [round(rows[step - 1]["time"] - start, 2) for step in steps],
        "blocked": spans(rows, "perf/weight_sync_s"),
        "loads": spans([event for event in loads if event["event"] == "published"], "seconds"),
        "rollout_ends": sorted({round(r["time"] - start, 1) for r in routing if start < r["time"] < end}),
    }


def one(seed, settings):
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        out = run(load_recipe(seed=seed, **settings), folder, say=lambda _: None)
        seconds, rows = time.monotonic() - started, read_rows(out / "metrics.jsonl")
        figures = {
            "wall_s": seconds,
            "steps_s": rows[-1]["time"] - rows[0]["time"],
            "first_sync_s": rows[0]["perf/weight_sync_s"],  # before the first step, and the same in every mode
            "blocked_s": sum(row.get("perf/weight_sync_s", 0) for row in rows[1:]),
            "dropped": sum(row.get("sample/dropped_stale_total", 0) for row in rows),
            "staleness": mean(row["sample/staleness_mean"] for row in rows if "sample/staleness_mean" in row),
            "last_tenth": mean(row["reward"] for row in rows[-6:]),
            "held_out": held_out(out / "final-adapter"),
        }
        figures = {key: round(value, 3) for key, value in figures.items()}
        print(seed, settings, figures, flush=True)
        return figures | columns(out, "reward") | ({} if seed else {"timeline": timeline(out, rows)})


if __name__ == "__main__":
    runs = [{mode: one(seed, settings) for mode, settings in MODES.items()} for seed in range(3)]
    save("sync-modes", {mode: [run[mode] for run in runs] for mode in MODES})
