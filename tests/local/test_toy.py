import random
import re
from statistics import mean

import pytest

from lorakit.local import toy
from lorakit.local.toy import sums
from lorakit.local.toy.__main__ import make
from lorakit.runfolder import read_rows
from lorakit.task.data import load_problems
from lorakit.task.evaluate import load_policy, pass_rates
from lorasync.proxy import block_hashes
from support.adapters import toy_prompts


def operands(problem):
    return tuple(map(int, re.findall(r"\d+", problem["prompt"][0]["content"])))


@pytest.mark.parametrize(("path", "pool"), [(toy.TRAIN, "train"), (toy.HELD_OUT, "held_out")])
def test_shipped_problems_are_right_and_from_their_own_pool(path, pool):
    for problem in load_problems(path):
        a, b = operands(problem)
        assert problem["answer"] == str(a + b)
        assert sums.pool_of(a, b) == sums.pool_of(b, a) == pool


def test_pretraining_draws_from_neither():
    rng = random.Random(0)
    assert {sums.pool_of(*sums.draw("pretrain", rng)) for _ in range(1000)} == {"pretrain"}


def test_the_recorded_pass_rates_are_the_shipped_models():
    rows = read_rows(toy.TRAIN)
    assert all(0.2 <= row["pass_rate"] <= 0.8 for row in rows)
    fresh = pass_rates(*load_policy(toy.MODEL), rows[:64], samples=4, seed=1)
    assert mean(fresh) == pytest.approx(mean(row["pass_rate"] for row in rows[:64]), abs=0.1)


def test_prompts_share_three_blocks_and_differ_in_the_fourth():
    first, second = (block_hashes(prompt, 16) for prompt in toy_prompts(2))
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, True, True, False]


@pytest.mark.slow
def test_the_remake_is_seeded(tmp_path):
    for name in "ab":
        make(tmp_path / name, seed=3, steps=2, candidates=1)
    for file in ("model/model.safetensors", "held_out.jsonl"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()
    assert (tmp_path / "a/model/tokenizer.json").read_bytes() == (toy.MODEL / "tokenizer.json").read_bytes()
