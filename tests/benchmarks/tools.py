"""`lorasync run tools` for seeds 0 to 4: wall time, reward gain and held-out score."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from lorakit.runfolder import read_rows
from support.commands import run_arguments
from support.results import save


def one(seed, out):
    started = time.monotonic()
    command = [sys.executable, "-m", "lorasync", *run_arguments(out, "tools", seed=seed)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - started
    rewards = [row["reward"] for row in read_rows(out / "metrics.jsonl")]
    tenth = len(rewards) // 10
    return {
        "seed": seed,
        "seconds": round(seconds, 1),
        "first_tenth": round(mean(rewards[:tenth]), 3),
        "last_tenth": round(mean(rewards[-tenth:]), 3),
        "held_out": [round(row["reward"], 3) for row in read_rows(out / "eval.jsonl")],
    }


if __name__ == "__main__":
    runs = []
    for seed in range(5):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(one(seed, Path(folder)))
        print(runs[-1], flush=True)
    save("tools", {"runs": runs})
