"""The problems, their three disjoint pools, and the careless working that the base model imitates."""

import random
import zlib
from typing import Literal

from ...task.data import Problem

Pool = Literal["pretrain", "train", "held_out"]

# Over one half, so that greedy decoding drops carries too and cannot stand in for training.
DROPS_A_CARRY = 0.55
FORGETS_THE_BOX = 0.1


def pool_of(a: int, b: int) -> Pool:
    """Which pool a sum belongs to. a+b and b+a share one, so neither leaks the other."""
    tenth = zlib.crc32(f"{min(a, b)}+{max(a, b)}".encode()) % 10
    return "held_out" if tenth == 0 else "train" if tenth == 1 else "pretrain"


def draw(pool: Pool, rng: random.Random) -> tuple[int, int]:
    while True:
        a, b = rng.randint(100, 999), rng.randint(100, 999)
        if pool_of(a, b) == pool:
            return a, b


def problem(a: int, b: int) -> Problem:
    return {"prompt": [{"role": "user", "content": f"What is {a}+{b}?"}], "answer": str(a + b)}


def distinct_pairs(pool: Pool, count: int, rng: random.Random) -> list[tuple[int, int]]:
    pairs: dict[tuple[int, int], None] = {}
    while len(pairs) < count:
        pairs[draw(pool, rng)] = None
    return list(pairs)


def distinct_problems(pool: Pool, count: int, rng: random.Random) -> list[Problem]:
    return [problem(a, b) for a, b in distinct_pairs(pool, count, rng)]


def careless_working(a: int, b: int, rng: random.Random) -> str:
    r"""Column addition, such as `2+9=11, 7+8+1=16, 4+3+1=8, \boxed{861}`, with the two slips above."""
    columns, result, carry = [], "", False
    for place in (2, 1, 0):
        terms = [int(str(a)[place]), int(str(b)[place])]
        if carry and rng.random() >= DROPS_A_CARRY:
            terms.append(1)
        total = sum(terms)
        columns.append(f"{'+'.join(map(str, terms))}={total}")
        result = str(total % 10 if place else total) + result
        carry = total > 9
    return ", ".join([*columns, f"so {result}" if rng.random() < FORGETS_THE_BOX else f"\\boxed{{{result}}}"])
