"""Races to a reward of 0.8 on the toy task, at 32 samples a step and one learning rate. A run ends at the line."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean

from support.racing import freshness, kit, synchronous, taking_turns, timed_steps
from support.results import held_out, save

GOAL, WINDOW, MOST_STEPS, CHECKPOINT_EVERY = 0.8, 10, 150, 5
SLOW = {"token_time_s": 0.010}  # a step's rollouts then take about as long as its training
fresh = partial(kit, preset="fresh")

RACES = {  # each with its number of seeds
    "race": (
        5,
        {
            "synchronous": partial(synchronous, preset="laptop"),
            "laptop": partial(kit, preset="laptop"),
            "fresh": fresh,
            "fresh, late bucket": partial(fresh, bucket_lag_s=2.5),
        },
    ),
    "slow": (3, {"taking turns": partial(taking_turns, preset="fresh", **SLOW), "fresh": partial(fresh, **SLOW)}),
    "age": (2, {f"lookahead={n}": partial(fresh, lookahead=n, max_staleness=24, queue_size=512) for n in (4, 16)}),
}


def at_the_line(rewards):
    return len(rewards) >= WINDOW and mean(rewards[-WINDOW:]) > GOAL


def held_out_scores(out, steps):
    """By step, up to the first checkpoint that passes the goal. The base model scores 0.46."""
    scores = {}
    for step in range(2 * CHECKPOINT_EVERY, steps, CHECKPOINT_EVERY):
        scores[step] = held_out(out / f"checkpoint-{step}", samples=2)
        if scores[step] > GOAL:
            break
    return scores


def one(command, seed, scored):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        settings = {"seed": seed, "steps": MOST_STEPS, "checkpoint_every": CHECKPOINT_EVERY, "keep_rollouts": "all"}
        result = timed_steps(command(out, **settings), at_the_line)
        assert at_the_line(result["rewards"]), "it ended short of the goal"
        result = {"steps": len(result["rewards"])} | result
        if command.func is not synchronous:
            result |= freshness(out, result["steps"])
        return result | ({"held_out": held_out_scores(out, result["steps"])} if scored else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=RACES)
    what = parser.parse_args().what
    seeds, arms = RACES[what]
    results = {name: [] for name in arms}
    for seed in range(seeds):
        for name, command in arms.items():
            result = one(command, seed, scored=what == "race")
            results[name].append(result)
            print(name, result | {"rewards": "...", "seconds": result["seconds"][:: result["steps"] - 1]}, flush=True)
    save(f"fresh-{what}", results)
