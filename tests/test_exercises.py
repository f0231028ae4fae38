"""The notebooks' exercises, without executing a notebook, and the helper that checks them."""

import math
import re
from itertools import pairwise
from statistics import mean

import pytest
import torch

from lorakit.course import case, verdict
from lorakit.solutions import SOLUTIONS
from support.notebooks import NOTEBOOKS, cells_of


def removes_while_iterating(versions, newest, most):
    for version in versions:
        if newest - version > most:
            versions.remove(version)
    return versions


def checks_only_the_last_file(listed, found):
    for name, size in listed.items():
        whole = found.get(name) == size
    return whole


def pays_whole_dollars(killed_after, every, step_s, usd_an_hour):
    return (killed_after % every * step_s + 600) * usd_an_hour // 3600


def falls_back_on_the_last_replica(matched, common, busy, imbalance):
    best = min(range(len(busy)), key=lambda i: (-matched[i], busy[i]))
    return best if matched[best] > common and busy[best] - min(busy) <= imbalance else len(busy) - 1


# Wrong answers that pass the cases which a notebook lists.
CAUGHT_BY_GENERATED_INPUTS = {
    "fresh_enough": removes_while_iterating,
    "is_whole": checks_only_the_last_file,
    "wasted_usd": pays_whole_dollars,
    "choose": falls_back_on_the_last_replica,
}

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


def named(name, function):
    """`verdict` finds an exercise's solution by the function's name."""

    def as_the_reader_wrote_it(*arguments):
        return function(*arguments)

    as_the_reader_wrote_it.__name__ = name
    return as_the_reader_wrote_it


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
        mistakes = [named(blank.__name__, mistake) for mistake in MISTAKES.get(blank.__name__, [])]
        right, *wrong = verdicts + [verdict(mistake, *cases) for mistake in mistakes]
        assert blank.__name__ in SOLUTIONS, "add the exercise to lorakit/solutions.py"
        assert right.startswith("Right") and "300 generated inputs" in right, right
        assert wrong and all(text.startswith("Not yet") for text in wrong), wrong
        if subtle := CAUGHT_BY_GENERATED_INPUTS.get(blank.__name__):
            assert "This is a generated input" in verdict(named(blank.__name__, subtle), *cases)


def test_the_generated_input_that_is_shown_is_small_and_always_the_same():
    wrong = named("fresh_enough", removes_while_iterating)
    shown = verdict(wrong)
    assert re.match(r"Not yet: fresh_enough\(\[\d, \d\], \d, \d\) gives \[\d\], and should give \[\]", shown)
    assert verdict(wrong) == shown


def test_an_answer_that_is_rounded_to_cents_is_right():
    in_cents = named("wasted_usd", lambda *arguments: round(SOLUTIONS["wasted_usd"].function(*arguments), 2))
    assert verdict(in_cents).startswith("Right")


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
