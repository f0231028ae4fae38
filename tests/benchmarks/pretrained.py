"""SmolLM2-135M-Instruct learns, on a CPU, to answer a small sum correctly and then stop."""

import random
import re
import tempfile
import time
from pathlib import Path
from statistics import mean

from lorakit.launch import load_recipe, run
from lorakit.task.data import save_problems

MODEL, MAX_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
SETTINGS = {"steps": 40, "learning_rate": 1e-3, "max_tokens": MAX_TOKENS, "context": 64, "replicas": 1, "sync_every": 2}
SETTINGS |= {"group_size": 8, "micro_batch": 8, "accumulation": 2, "in_flight": 16, "queue_size": 8}


def right_and_brief(completions, completion_ids, answer, **_):
    """1 if the reply ends by itself and its last number is the sum."""
    return [
        float(len(ids) < MAX_TOKENS and re.findall(r"\d+", messages[-1]["content"])[-1:] == [gold])
        for messages, ids, gold in zip(completions, completion_ids, answer, strict=True)
    ]


def problem(a, b):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    return {"prompt": messages, "answer": str(a + b)}


def main(folder):
    from lorakit.task.evaluate import load_policy, sample_answers  # this file is also read as the reward
    from support.results import columns, save

    problems = [problem(a, b) for a in range(10, 50) for b in range(2, 10)]
    random.Random(0).shuffle(problems)
    held_out, started = problems[:64], time.monotonic()
    save_problems(problems[64:], folder / "sums.jsonl")
    recipe = load_recipe(model=MODEL, dataset=folder / "sums.jsonl", reward=f"{__file__}:right_and_brief", **SETTINGS)
    out = run(recipe, folder / "run", on_step=lambda row: print(row["step"], row["reward"], flush=True))
    results = {"model": MODEL, "settings": SETTINGS, "minutes": round((time.monotonic() - started) / 60, 1)}
    for name, adapter in (("before", None), ("after", out / "final-adapter")):
        sampling = {"samples": 2, "max_tokens": MAX_TOKENS, "reward": right_and_brief}
        groups = sample_answers(*load_policy(MODEL, adapter), held_out, **sampling)
        answers = [(p, answer) for p, group in zip(held_out, groups, strict=True) for answer in group]
        results[name] = {
            "held_out": round(mean(answer.correct for _, answer in answers), 3),
            "names_the_sum": round(mean(p["answer"] in re.findall(r"\d+", a.text) for p, a in answers), 3),
            "examples": [[p["prompt"][-1]["content"], answer.text] for p, answer in answers[:10:2]],
        }
    save("pretrained", results | {"metrics": columns(out, "reward", "completions/mean_length", "kl")})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
