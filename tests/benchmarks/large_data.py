"""What the checks before a launch cost on 200,000 rows: reading, measuring each prompt, trying the reward, saving.

Each case runs in a new process, so its CPU time and peak memory include importing transformers and torch.
"""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from lorakit.launch import load_recipe
from lorakit.launch.task import load_task
from lorakit.task.data import save_problems
from support.results import save

ROWS = 200_000
SMOL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
OWN = {"reward": "reward.py:score"}
STORY = "A shop sold {} apples on Monday and {} on Tuesday, and wants to know how the two days went together. "
# The number of sentences before the question, and the settings.
CASES = {
    "toy, sums, boxed": (0, {}),
    "toy, sums, own reward": (0, OWN),
    "SmolLM2, word problems, boxed": (2, SMOL | {"context": 1024}),
    "SmolLM2, word problems, own reward": (2, SMOL | OWN | {"context": 1024}),
    "SmolLM2, word problems, tight context": (2, SMOL | {"context": 256}),
}


def write_set(path, sentences):
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(ROWS):
            a, b = rng.randrange(1000), rng.randrange(1000)
            prompt = STORY.format(a, b) * sentences + f"Box {a}+{b}."
            row = {"prompt": prompt, "answer": a + b, "id": number, "topic": "sums", "terms": [a, b]}
            print(json.dumps(row), file=file)


def check(settings):
    task = load_task(load_recipe(dataset="set.jsonl", **settings))
    save_problems(task.problems, Path("problems.jsonl"))
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"kept": len(task.problems), "cpu_s": round(time.process_time(), 1), "peak_mb": peak_bytes // 10**6}


def one(sentences, settings):
    with tempfile.TemporaryDirectory() as folder:
        write_set(Path(folder, "set.jsonl"), sentences)
        Path(folder, "reward.py").write_text("def score(terms, **_):\n    return [float(a < b) for a, b in terms]\n")
        with multiprocessing.get_context("spawn").Pool(1, os.chdir, [folder]) as process:
            return process.apply(check, [settings])


if __name__ == "__main__":
    save("large-data", {"rows": ROWS} | {name: one(*case) for name, case in CASES.items()})
