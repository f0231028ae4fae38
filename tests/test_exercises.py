"""The notebooks' exercises, without executing a notebook, and the helper that checks them."""

import math
import re
from itertools import pairwise
from statistics import mean

import pytest
import torch

from lorakit.course import case, verdict
from support.notebooks import NOTEBOOKS, cells_of

# Plausible wrong answers, beyond those that a notebook shows.
MISTAKES = {
    "fresh_enough": [
        lambda versions, newest, most: [v for v in versions if v >= most],
        lambda versions, newest, most: sorted({v for v in versions if newest - v <= most}),
        lambda versions, newest, most: [v for v in versions if newest - v <= 4],
        lambda versions, newest, most: [v for v in versions if max(versions) - v <= most],
    ],
    "leave_one_out": [
        lambda rewards: [r - (sum(rewards) - r) for r in rewards],
        lambda rewards: [r - (sum(rewards) - r) / len(rewards) for r in rewards],
        lambda rewards: [r - sum(rewards) / (len(rewards) - 1) for r in rewards],
    ],
    "is_whole": [
        lambda listed, found: listed == found,
        lambda listed, found: sum(found.values()) >= sum(listed.values()),
        lambda listed, found: sum(found.get(name, 0) for name in listed) == sum(listed.values()),
        lambda listed, found: all(size in found.values() for size in listed.values()),
        lambda listed, found: any(found.get(name) == size for name, size in listed.items()),
        lambda listed, found: all(listed.get(name, size) == size for name, size in found.items()),
    ],
    "logged_kl": [
        lambda mu, pi: sum(p / m - 1 - math.log(p / m) for m, p in zip(mu, pi, strict=True)),
        lambda mu, pi: mean(m / p - 1 - math.log(m / p) for m, p in zip(mu, pi, strict=True)),
        lambda mu, pi: mean(p / m - 1 - math.log2(p / m) for m, p in zip(mu, pi, strict=True)),
    ],
    "requests_needed": [
        lambda tokens, tau, train_s: round(tokens * tau / train_s),
        lambda tokens, tau, train_s: tokens * tau // train_s + 1,
        lambda tokens, tau, train_s: math.ceil(tokens / tau / train_s),
    ],
    "last_number_is": [
        lambda text, answer: float(text.endswith(answer)),
        lambda text, answer: float(re.findall(r"\d+", text)[-1] == answer),
        lambda text, answer: float(answer in re.findall(r"\d+", text)),
        lambda text, answer: float(text.split()[-1:] == [answer]),
    ],
    "all_right": [
        lambda k, tries, right: 1 - math.comb(tries - right, k) / math.comb(tries, k),
        lambda k, tries, right: math.comb(right, k) / tries**k,
        lambda k, tries, right: right / tries * (right >= k),
    ],
    "may_start": [
        lambda started, done, lookahead: started != 2,
        lambda started, done, lookahead: started <= done + 1,
        lambda started, done, lookahead: started <= lookahead,
        lambda started, done, lookahead: started != done + lookahead + 1,
        lambda started, done, lookahead: started <= done + lookahead + 1,
        lambda started, done, lookahead: started <= (done + 1) * lookahead,
    ],
    "loss_mask": [
        lambda turns: [0] * turns[-1][0] + [1] * turns[-1][1],
        lambda turns: [0] * turns[0][0] + [1] * (sum(turns[-1]) - turns[0][0]),
        lambda turns: [0] * (turns[0][0] - 1) + [bit for _, written in turns for bit in [0] + [1] * written],
    ],
}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_each_exercise_passes_its_solution_and_no_mistake(name):
    """An `exercise` cell stands alone. A `solution` follows: its first code block is right, and the others wrong."""
    pairs = [pair for pair in pairwise(cells_of(name)) if "exercise" in pair[0].metadata.get("tags", [])]
    assert pairs
    for exercise, solution in pairs:
        assert "solution" in solution.metadata.tags and "<details>" in solution.source
        checks = []
        names = {"case": case, "check": lambda *arguments, checks=checks: checks.append(arguments)}
        exec(exercise.source, names)
        ((blank, *cases),) = checks
        assert verdict(blank, *cases).startswith("Your turn")

        verdicts = []
        for block in re.findall(r"```python\n(.*?)```", solution.source, re.DOTALL):
            exec(block, names)
            verdicts.append(verdict(names[blank.__name__], *cases))
        right, *wrong = verdicts + [verdict(mistake, *cases) for mistake in MISTAKES.get(blank.__name__, [])]
        assert right.startswith("Right"), right
        assert wrong and all(text.startswith("Not yet") for text in wrong), wrong


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda values: torch.tensor(values) / 3, "Right, on all 2 cases."),
        (lambda values: tuple(value / 3 for value in values), "Right"),
        (lambda values: [values.pop() / 3], "([3, 6]) gives [2.0], and should give [1.0, 2.0].\nAll of them."),
        (lambda values: "third", "gives 'third', and should give [0.3333].\nDivide."),
        (lambda values: values / 3, "([1]) raises TypeError"),
        (lambda values: None, "Your turn"),
        (lambda values: values.sort(), "([1]) gives nothing back. Is a `return` missing?"),
    ],
)
def test_a_verdict_says_what_is_wrong(function, words):
    cases = case([1], gives=[0.3333], hint="Divide."), case([3, 6], gives=[1.0, 2.0], hint="All of them.")
    assert words in verdict(function, *cases)
