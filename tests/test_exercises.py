"""The notebooks' exercises, without executing a notebook, and the helper that checks them."""

import re
import runpy
from itertools import pairwise

import pytest
import torch

from support.notebooks import FOLDER, NOTEBOOKS, cells_of

COURSE = runpy.run_path(FOLDER / "course.py")
case, verdict = COURSE["case"], COURSE["verdict"]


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
        right, *wrong = verdicts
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
    ],
)
def test_a_verdict_says_what_is_wrong(function, words):
    cases = case([1], gives=[0.3333], hint="Divide."), case([3, 6], gives=[1.0, 2.0], hint="All of them.")
    assert words in verdict(function, *cases)
