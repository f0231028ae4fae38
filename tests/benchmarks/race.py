"""Races TRL's synchronous trainer to a held-out score, with SmolLM2-135M-Instruct on two tasks.

Both sides get the preset `smol`'s batch, adapter and learning rate, the same problems in order, and both cores.
Checkpoints are scored on the held-out set, off the clock. The arms alternate, so that a slow hour slows them all.
"""

import argparse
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
from support.racing import freshness, kit, synchronous, synchronous_with_our_kernels, taking_turns, timed_steps
from support.results import save

SEEDS, MOST_STEPS, EVERY, WINDOW = 3, 48, 2, 4
GOALS = {"stories": 0.7, "sums": 0.7}
NEAR = 0.15  # checkpoints are scored from where the training reward is this far below the goal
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


class Judge:
    """Scores a run's checkpoints in order, until one reaches the goal."""

    def __init__(self, out, goal, held_out):
        self.out, self.goal, self.held_out = out, goal, held_out
        self.task = load_task(held_out, lambda _: None)
        self.scores, self.winning_step = {}, None

    def is_worth_a_look(self, rewards):
        has_a_new_checkpoint = len(rewards) % EVERY == 1  # a step is printed before it is saved
        return has_a_new_checkpoint and mean(rewards[-WINDOW:]) > self.goal

    def has_a_winner(self, rewards):
        for step in range(max(self.scores, default=0) + EVERY, len(rewards), EVERY):
            if not self.scores and mean(rewards[max(0, step - 2) : step + 2]) <= self.goal - NEAR:
                continue
            groups = try_in_this_process(
                self.held_out, self.task, self.held_out.model, self.out / f"checkpoint-{step}", 2
            )
            self.scores[step] = round(summarise(groups)["reward"], 3)
            if self.scores[step] >= self.goal:
                self.winning_step = step
                return True
        return False


def one(arm, goal, settings):
    held_out = load_recipe("smol", **settings).held_out
    settings |= {"eval_dataset": "", "steps": MOST_STEPS, "checkpoint_every": EVERY, "keep_checkpoints": 0}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        judge = Judge(out, goal, held_out)
        command = ARMS[arm](out, "smol", keep_rollouts="all", **settings)
        result = timed_steps(command, judge.is_worth_a_look, judge.has_a_winner)
        steps = judge.winning_step
        result |= {"held_out": judge.scores, "steps": steps, "seconds_to_goal": steps and result["seconds"][steps - 1]}
        return result | ({} if arm.startswith("synchronous") else freshness(out, steps or len(result["rewards"])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=GOALS)
    args = parser.parse_args()
    results = {arm: [] for arm in ARMS}
    with tempfile.TemporaryDirectory() as data:
        task = sums(Path(data)) if args.task == "sums" else {}
        for seed in range(SEEDS):
            for arm in ARMS:
                results[arm].append(one(arm, GOALS[args.task], task | {"seed": seed}))
                print(arm, results[arm][-1] | {"seconds": "..."}, flush=True)
            save(f"race-{args.task}", {"goal": GOALS[args.task], "arms": results})
