"""Does the background sync delay learning, or damage it? Runs of 120 steps, with and without a late bucket.

A load takes about five of the toy's steps on a bucket that is 2.5 s late, and two on one that is 1 s late.
"""

import tempfile
from statistics import median

from lorakit.launch import load_recipe, run
from lorakit.runfolder import read_rows
from support.results import columns, save


def one(seed, lag_s):
    with tempfile.TemporaryDirectory() as folder:
        out = run(load_recipe(steps=120, seed=seed, sync="background", bucket_lag_s=lag_s), folder)
        rows = read_rows(out / "metrics.jsonl")
        step_s = (rows[-1]["time"] - rows[0]["time"]) / (len(rows) - 1)
        load_s = median(row["sync/publish_s"] for row in rows if "sync/publish_s" in row)
        dropped = sum(row.get("sample/dropped_stale_total", 0) for row in rows)
        return {"load_steps": round(load_s / step_s, 1), "dropped": dropped} | columns(out, "reward")


if __name__ == "__main__":
    save("background-reward", {f"{lag_s:g} s late": [one(seed, lag_s) for seed in range(3)] for lag_s in (0, 1, 2.5)})
