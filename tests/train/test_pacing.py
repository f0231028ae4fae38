"""`lookahead`'s two halves, joined by a queue. Whole paced runs are in the tests of resuming and of real vLLM."""

import itertools
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

from lorakit.launch import load_recipe
from lorakit.train import pacing
from lorakit.train.worker import Pace


class Worker:
    """Makes every group that the gate admits, whenever the trainer asks for a sample."""

    def __init__(self, pace, group_size, samples_of_a_group):
        self.gate, self.samples_of_a_group = pacing.Gate(pace, group_size, lambda: 0), samples_of_a_group
        self.groups = self.waiting = 0

    def admits(self):
        attempt = self.gate.admit(self.groups)
        try:
            attempt.send(None)
        except StopIteration:
            return True
        attempt.close()
        return False

    def get(self, timeout):
        while self.admits():
            samples = self.samples_of_a_group()
            self.gate.scored(samples)
            self.groups, self.waiting = self.groups + 1, self.waiting + samples
        assert self.waiting, "deadlock"
        self.waiting -= 1


def joined(recipe, samples_of_a_group):
    pace, metrics = Pace(), defaultdict(list)
    worker = Worker(pace, recipe.group_size, samples_of_a_group)
    parts = {"_metrics": {"train": metrics}, "model_version": 0, "add_callback": lambda _: None}
    return pacing.Allowance(SimpleNamespace(rollout_queue=worker, **parts), recipe, pace), worker, metrics


@pytest.mark.parametrize(("lookahead", "ranks"), list(itertools.product([1, 3], [1, 2])))
async def test_generation_stays_exactly_that_many_steps_ahead(lookahead, ranks):
    allowance, worker, _ = joined(load_recipe(lookahead=lookahead, ranks=ranks), lambda: 8)
    for _ in range(5):
        for _ in range(32 * ranks):
            allowance.get(1)
        allowance.on_step_end(None, None, None)
        assert worker.waiting == lookahead * 32 * ranks


@pytest.mark.parametrize("seed", range(20))
async def test_the_trainer_never_starves_whatever_is_dropped_forked_or_packed(seed):
    rng = random.Random(seed)
    sizes = {"group_size": rng.randint(2, 16), "accumulation": rng.randint(1, 4), "ranks": rng.randint(1, 2)}
    recipe = load_recipe(lookahead=rng.randint(1, 2), token_budget=rng.choice([0, 256, 2048]), **sizes)
    allowance, worker, metrics = joined(recipe, lambda: rng.choice([0, 1, recipe.group_size, 2 * recipe.group_size]))
    for _ in range(20):
        for _ in range(rng.randint(1, 100)):
            allowance.get(1)
            metrics["sample/dropped_stale_total"] += [1] * (rng.random() < 0.3)
        allowance.on_step_end(None, None, None)
        metrics.clear()
        assert worker.waiting <= recipe.lookahead * 100 + 200 + 2 * recipe.group_size


async def test_a_version_on_its_way_is_waited_for_once_and_not_for_ever():
    asked = []
    gate = pacing.Gate(Pace(limit=100, newest_version=2), 8, lambda: asked.append(1) or 1)
    await gate.admit(0)
    assert asked
    asked.clear()
    await gate.admit(1)
    assert not asked
