"""The solution of each exercise in the notebooks, and a way to make up inputs for it.

`check` finds a solution by the name of the reader's function. Inputs are small, so that a reader can work one out by
eye, and each has only one right answer.
"""

import math
import re
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

Arguments = tuple[Any, ...]
Function = Callable[..., Any]


class Solution(NamedTuple):
    """A right answer to an exercise. `draw` makes up the arguments of one call."""

    function: Function
    draw: Callable[[Random], Arguments]


SOLUTIONS: dict[str, Solution] = {}


def tried_on(draw: Callable[[Random], Arguments]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        SOLUTIONS[function.__name__] = Solution(function, draw)
        return function

    return register


def _numbers(rng: Random, low: int, high: int, count: int) -> list[int]:
    return [rng.randint(low, high) for _ in range(count)]


# Notebook 00


def _waiting_rollouts(rng: Random) -> Arguments:
    newest = rng.randint(1, 9)
    return _numbers(rng, 1, newest, rng.randint(0, 6)), newest, rng.randint(0, 5)


@tried_on(_waiting_rollouts)
def fresh_enough(versions: list[int], newest: int, max_staleness: int) -> list[int]:
    return [version for version in versions if newest - version <= max_staleness]


# Notebook 01


@tried_on(lambda rng: (rng.choices([0, 0.5, 1], k=rng.randint(2, 8)),))
def leave_one_out(rewards: list[float]) -> list[float]:
    others = len(rewards) - 1
    return [reward - (sum(rewards) - reward) / others for reward in rewards]


# Notebook 02


def _checkpoint(rng: Random) -> Arguments:
    listed = {name: rng.randint(0, 9) for name in "abcd"[: rng.randint(1, 4)]}
    found = {name: size for name, size in listed.items() if rng.random() < 0.85}
    for name in found:
        if rng.random() < 0.2:
            found[name] = rng.randint(0, found[name])
    if rng.random() < 0.3:
        found["log"] = rng.randint(1, 9)
    return listed, found


@tried_on(_checkpoint)
def is_whole(listed: dict[str, int], found: dict[str, int]) -> bool:
    return all(found.get(name) == size for name, size in listed.items())


# Notebook 03


@tried_on(lambda rng: (rng.randint(0, 200), rng.random() < 0.5))
def slots(max_staleness: int, evaluating: bool) -> int:
    return max_staleness + 2 + int(evaluating)


# Notebook 04


def _preemption(rng: Random) -> Arguments:
    usd_an_hour = rng.randint(18, 40)  # dear enough that an answer in whole cents passes
    return rng.randint(1, 500), rng.choice([5, 10, 40, 50]), rng.randint(1, 30), usd_an_hour


@tried_on(_preemption)
def wasted_usd(killed_after: int, checkpoint_every: int, step_s: float, usd_an_hour: float) -> float:
    lost_steps = killed_after % checkpoint_every
    return (lost_steps * step_s + 600) / 3600 * usd_an_hour


# Notebook 05


def _replicas(rng: Random) -> Arguments:
    count = rng.randint(2, 5)
    busy = rng.sample(range(10), count)  # all different, so that there is no tie to break
    return _numbers(rng, 0, 4, count), rng.randint(0, 2), busy, rng.randint(0, 8)


@tried_on(_replicas)
def choose(matched: list[int], common: int, busy: list[int], imbalance: int) -> int:
    replicas = range(len(busy))
    idlest = min(replicas, key=lambda i: busy[i])
    best = min(replicas, key=lambda i: (-matched[i], busy[i]))
    has_room = busy[best] - busy[idlest] <= imbalance
    return best if matched[best] > common and has_room else idlest


def _prompt(rng: Random) -> Arguments:
    tokens = "".join(rng.choices("abc", k=rng.randint(1, 10)))
    return tokens, rng.randint(1, 4), f"v{rng.randint(1, 9)}"


@tried_on(_prompt)
def block_keys(tokens: str, size: int, adapter: str) -> list[str]:
    return [adapter + tokens[:end] for end in range(size, len(tokens) + 1, size)]


# Notebook 06


def _two_policies(rng: Random) -> Arguments:
    tokens = rng.randint(1, 4)
    mu, pi = (rng.choices([0.1, 0.2, 0.4, 0.5, 0.8], k=tokens) for _ in range(2))
    return mu, pi


@tried_on(_two_policies)
def logged_kl(mu: list[float], pi: list[float]) -> float:
    ratios = [new / old for old, new in zip(mu, pi, strict=True)]
    return sum(rho - 1 - math.log(rho) for rho in ratios) / len(ratios)


# Notebook 07


def _step(rng: Random) -> Arguments:
    tau = rng.choice([0.125, 0.25, 0.5])  # powers of two, so that no order of the arithmetic rounds
    return rng.randint(1, 2000), tau, rng.choice([1, 2, 4, 8])


@tried_on(_step)
def requests_needed(tokens: int, tau: float, train_s: float) -> int:
    return math.ceil(tokens * tau / train_s)


# Notebook 08


def _reply(rng: Random) -> Arguments:
    numbers = ["5", "15", "51", "115"]
    words = rng.choices([*numbers, "so", "or", "15.", "(5)", "7+8=15"], k=rng.randint(0, 4))
    return " ".join(words), rng.choice(numbers)


@tried_on(_reply)
def last_number_is(text: str, answer: str) -> float:
    return float(re.findall(r"\d+", text)[-1:] == [answer])


# Notebook 09


def _tries(rng: Random) -> Arguments:
    tries = rng.randint(1, 9)
    return rng.randint(1, tries), tries, rng.randint(0, tries)


@tried_on(_tries)
def all_right(k: int, tries: int, right: int) -> float:
    return math.comb(right, k) / math.comb(tries, k)


# Notebook 10


def _batches(rng: Random) -> Arguments:
    done = rng.randint(0, 12)
    return done + rng.randint(0, 6), done, rng.randint(1, 4)


@tried_on(_batches)
def may_start(started: int, done: int, lookahead: int) -> bool:
    return started <= done + lookahead


# Notebook 11


def _conversation(rng: Random) -> Arguments:
    turns, length = [], 0
    for _ in range(rng.randint(1, 4)):
        prompt, written = length + rng.randint(1, 3), rng.randint(1, 3)
        turns.append((prompt, written))
        length = prompt + written
    return (turns,)


@tried_on(_conversation)
def loss_mask(turns: list[tuple[int, int]]) -> list[int]:
    mask: list[int] = []
    for prompt, written in turns:
        mask += [0] * (prompt - len(mask)) + [1] * written
    return mask


# Notebook 12


def _groups(rng: Random) -> Arguments:
    size = rng.randint(2, 4)
    return ([rng.choices([0, 0.25, 1], k=size) for _ in range(rng.randint(1, 4))],)


@tried_on(_groups)
def signal_share(groups: list[list[float]]) -> float:
    return sum(len(set(rewards)) > 1 for rewards in groups) / len(groups)


# Notebook 13


def _right_or_wrong(rng: Random) -> Arguments:
    size = rng.randint(2, 3)
    return ([_numbers(rng, 0, 1, size) for _ in range(rng.randint(1, 4))],)


@tried_on(_right_or_wrong)
def stuck_share(groups: list[list[int]]) -> float:
    return sum(not any(rewards) for rewards in groups) / len(groups)
