"""The preset `smol` on three seeds: `run` and `try`, each from the command to its end. The model is downloaded already.

`--beside PYTHON` alternates with the kit of another environment, such as an earlier release's.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lorakit.runfolder import EVAL, EVAL_ROLLOUTS, read_rows
from support.results import columns, save

STEP_PARTS = ("perf/step_s", "perf/fwd_bwd_s", "perf/rollout_wait_s", "perf/weight_sync_s", "perf/optimizer_s")


def timed(python, *arguments):
    """The command's seconds, and those until the end of its first and its last step."""
    started, step_ends = time.monotonic(), []
    with subprocess.Popen([python, "-P", "-m", "lorasync", *arguments], stdout=subprocess.PIPE, text=True) as process:
        step_ends += (time.monotonic() - started for line in process.stdout if line.startswith("step "))
    assert process.returncode == 0
    return [round(seconds, 1) for seconds in (time.monotonic() - started, *step_ends[:1], *step_ends[-1:])]


def one(python, out, seed):
    (try_s,) = timed(python, "try", "smol", f"--set=seed={seed}")
    seconds, first_step_s, last_step_s = timed(python, "run", "smol", f"--set=seed={seed}", f"--out={out}")
    result = {"seconds": round(seconds), "first_step_s": first_step_s, "last_step_s": last_step_s, "try_s": try_s}
    print(python, result, read_rows(out / EVAL)[-1]["reward"], flush=True)
    for name, row in zip(("before", "after"), read_rows(out / EVAL), strict=True):
        result[name] = {key: round(row[key], 3) for key in ("reward", "reward_se", "pass@1", "length", "cut_off")}
        replies = [each for each in read_rows(out / EVAL_ROLLOUTS) if each["step"] == row["step"]]
        result[name]["examples"] = [
            [each["prompt"].rpartition("user: ")[2], each["completion"]] for each in replies[::4]
        ]
    return result | {"metrics": columns(out, "reward", "sample/staleness_mean", *STEP_PARTS)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="PYTHON")
    beside = parser.parse_args().beside
    pythons = {"seeds": sys.executable} | ({"beside": beside} if beside else {})
    results = {name: [] for name in pythons}
    timed(sys.executable, "plan", "smol")  # a model is checked once on a machine, and that is not timed
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(3):
            for name, python in pythons.items():
                results[name].append(one(python, Path(folder, f"{name}-{seed}"), seed))
    sys.argv = [word if word != beside else "PYTHON" for word in sys.argv]
    save("smol", results)
