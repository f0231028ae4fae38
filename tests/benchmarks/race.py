"""Races TRL's synchronous trainer to a held-out score, with SmolLM2-135M-Instruct on two tasks.

Both sides get the preset `smol`'s batch, adapter and learning rate, the same problems in order, and both cores.
The held-out set is scored afterwards, at each checkpoint. `--arms` runs some of the arms and keeps the others' results.
"""

import argparse
import json
import random
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean

from lorakit.launch import load_recipe
from lorakit.launch.scoring import try_in_this_process
from lorakit.launch.task import load_task
from lorakit.task.data import save_problems
from lorakit.task.scores import summarise
from support import ROOT
from support.racing import freshness, kit, synchronous, synchronous_with_our_kernels, taking_turns, timed_steps
from support.results import save

SEEDS, MOST_STEPS, EVERY, WINDOW = 3, 48, 2, 4
GOALS = {"stories": 0.7, "sums": 0.7}
NEAR = 0.15  # checkpoints are scored from where the training reward is this far below the goal, until as far above it
ARMS = {
    "synchronous": synchronous,
    "synchronous, our kernels": synchronous_with_our_kernels,
    "smol": kit,
    "taking turns": taking_turns,
    "lookahead=2": partial(kit, lookahead=2, in_flight=48, queue_size=48),
    "all the work": partial(kit, share_prompts=False, skip_zero_advantages=False),
}


def sums(folder):
    """The task of pretrained.py: a small sum, to be answered rightly and briefly."""
    problems = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(10, 50) for b in range(2, 10)]
    random.Random(0).shuffle(problems)
    save_problems(problems[:48], folder / "held_out.jsonl")
    save_problems(problems[48:], folder / "sums.jsonl")
    files = {"dataset": str(folder / "sums.jsonl"), "eval_dataset": str(folder / "held_out.jsonl")}
    reward = f"{Path(__file__).resolve().with_name('pretrained.py')}:right_and_brief"
    return files | {"reward": reward, "system_prompt": "Be brief.", "learning_rate": 1e-3, "max_tokens": 16}


def one(arm, goal, settings):
    held_out = load_recipe("smol", **settings).held_out
    task = load_task(held_out, lambda _: None)
    settings |= {"eval_dataset": "", "steps": MOST_STEPS, "checkpoint_every": EVERY, "keep_checkpoints": 0}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        command = ARMS[arm](out, "smol", keep_rollouts="all", **settings)
        result = timed_steps(command, lambda rewards: len(rewards) >= WINDOW and mean(rewards[-WINDOW:]) > goal + NEAR)
        rewards, result["held_out"], result["steps"] = result["rewards"], {}, None
        for step in range(EVERY, len(rewards), EVERY):
            if result["held_out"] or mean(rewards[max(0, step - 2) : step + 2]) > goal - NEAR:
                groups = try_in_this_process(held_out, task, held_out.model, out / f"checkpoint-{step}", 2)
                result["held_out"][step] = round(summarise(groups)["reward"], 3)
                if result["held_out"][step] >= goal:
                    result |= {"steps": step, "seconds_to_goal": result["seconds"][step - 1]}
                    break
        return result | ({} if arm.startswith("synchronous") else freshness(out, result["steps"] or len(rewards)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=GOALS)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    args = parser.parse_args()
    stored = ROOT / f"data/runs/race-{args.task}.json"
    results = json.loads(stored.read_text())["arms"] if stored.exists() else {}
    with tempfile.TemporaryDirectory() as data:
        task = sums(Path(data)) if args.task == "sums" else {}
        for arm in args.arms:
            results[arm] = []
            for seed in range(SEEDS):
                results[arm].append(one(arm, GOALS[args.task], task | {"seed": seed}))
                print(arm, results[arm][-1] | {"seconds": "..."}, flush=True)
            save(f"race-{args.task}", {"goal": GOALS[args.task], "arms": results})
