"""The toy through notebooks/by_hand for seeds 0 to 2: launch.py starts the other two files on the stand-in."""

import tempfile
import time
from pathlib import Path
from statistics import mean

from support.by_hand import TOY_FLAGS, PlainHub, history
from support.results import held_out, save

STEPS = 60


def one(seed, folder):
    started = time.monotonic()
    with PlainHub(folder) as hub, hub.launch(*TOY_FLAGS, "--seed", seed, "--max_steps", STEPS) as launch:
        assert launch.finish() == 0, launch.output + hub.job("trainer").log.read_text()
    seconds = time.monotonic() - started
    rewards = [row["reward"] for row in history(hub.run_folder(), STEPS)]
    return {
        "seed": seed,
        "seconds": round(seconds, 1),
        "first_ten": round(mean(rewards[:10]), 3),
        "last_ten": round(mean(rewards[-10:]), 3),
        "held_out": held_out(hub.run_folder() / f"checkpoint-{STEPS}"),
        "reward": [round(reward, 2) for reward in rewards],
    }


if __name__ == "__main__":
    runs = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(one(seed, Path(folder)))
        print(runs[-1], flush=True)
    save("by_hand", {"steps": STEPS, "held_out_before": held_out(), "runs": runs})
