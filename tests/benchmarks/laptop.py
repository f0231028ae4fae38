"""`lorasync run laptop` for seeds 0 to 4: wall time, reward gain and held-out accuracy."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean

from lorakit.runfolder import read_rows
from support.results import held_out, save


def one(seed, out):
    started = time.monotonic()
    command = [sys.executable, "-m", "lorasync", "run", "laptop", "--out", str(out), "--set", f"seed={seed}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - started
    rewards = [round(row["reward"], 3) for row in read_rows(out / "metrics.jsonl")]
    tenth = len(rewards) // 10
    return {
        "seed": seed,
        "seconds": round(seconds, 1),
        "first_tenth": round(mean(rewards[:tenth]), 3),
        "last_tenth": round(mean(rewards[-tenth:]), 3),
        "held_out": held_out(out / "final-adapter"),
        "versions": sum(row["event"] == "published" for row in read_rows(out / "sync.jsonl")),
        "rollouts": sorted(Counter(row["replica"] for row in read_rows(out / "routing.jsonl")).values()),
        "rewards": rewards,
    }


if __name__ == "__main__":
    runs = []
    for seed in range(5):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(one(seed, Path(folder)))
        print({key: value for key, value in runs[-1].items() if key != "rewards"}, flush=True)
    save("laptop", {"base_held_out": held_out(), "runs": runs})
