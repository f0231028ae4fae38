"""The preset `smol` on three seeds, from the command to its end. The model is already downloaded."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lorakit.runfolder import EVAL, EVAL_ROLLOUTS, read_rows
from support.racing import kit
from support.results import columns, save


def one(out, seed):
    started = time.monotonic()
    subprocess.run([sys.executable, *map(str, kit(out, "smol", seed=seed))], check=True)
    result = {"seconds": round(time.monotonic() - started)}
    for name, row in zip(("before", "after"), read_rows(out / EVAL), strict=True):
        result[name] = {key: round(row[key], 3) for key in ("reward", "reward_se", "pass@1", "length", "cut_off")}
        replies = [each for each in read_rows(out / EVAL_ROLLOUTS) if each["step"] == row["step"]]
        result[name]["examples"] = [
            [each["prompt"].rpartition("user: ")[2], each["completion"]] for each in replies[::4]
        ]
    return result | {"metrics": columns(out, "reward", "sample/staleness_mean", "perf/step_s")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save("smol", {"seeds": [one(Path(folder, str(seed)), seed) for seed in range(3)]})
