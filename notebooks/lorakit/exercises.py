"""Checks a reader's answer to an exercise: first on the notebook's cases, then against the solution."""

import copy
import dis
import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from .solutions import SOLUTIONS

GENERATED = 300
_STEPS_OF_A_BLANK = {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE"}  # a function with no lines yet


@dataclass
class Case:
    """One small input for an exercise, its right answer, and a hint."""

    arguments: tuple[Any, ...]
    gives: Any
    hint: str


def case(*arguments: Any, gives: Any, hint: str) -> Case:
    return Case(arguments, gives, hint)


def check(function: Callable[..., Any], *cases: Case) -> None:
    """Try a reader's function, and print the first thing that is wrong."""
    print(verdict(function, *cases))


def verdict(function: Callable[..., Any], *cases: Case) -> str:
    """Starts with "Right", "Not yet" or "Your turn"."""
    generated = generated_cases(function.__name__)
    for one in (*cases, *generated):
        if fault := _fault(function, one):
            return fault
    if generated:
        return f"Right, on all {len(cases)} cases and on {len(generated)} generated inputs."
    return f"Right, on all {len(cases)} cases."


def generated_cases(name: str) -> list[Case]:
    """The same every time, with the shortest first. There are none for a function that is no exercise."""
    if name not in SOLUTIONS:
        return []
    solution, rng = SOLUTIONS[name], Random(0)
    inputs = [solution.draw(rng) for _ in range(GENERATED)]
    inputs.sort(key=lambda arguments: len(repr(arguments)))
    hint = "The cases above pass. This is a generated input."
    return [Case(arguments, solution.function(*arguments), hint) for arguments in inputs]


def _fault(function: Callable[..., Any], one: Case) -> str | None:
    call = f"{function.__name__}({', '.join(map(repr, one.arguments))})"
    try:
        answer = _plain(function(*copy.deepcopy(one.arguments)))
    except Exception as error:
        return f"Not yet: {call} raises {type(error).__name__}: {error}"  # the hint is for a wrong answer
    if answer is None and _is_blank(function):
        return f"Your turn: make {function.__name__} return its answer."
    if answer is None and one.gives is not None:
        return f"Not yet: {call} gives nothing back. Is a `return` missing?"
    if not _same(answer, one.gives):
        return f"Not yet: {call} gives {answer!r}, and should give {one.gives!r}.\n{one.hint}"
    return None


def _is_blank(function: Callable[..., Any]) -> bool:
    return {step.opname for step in dis.get_instructions(function)} <= _STEPS_OF_A_BLANK


def _plain(value: Any) -> Any:
    """Tensors and arrays become lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _same(answer: Any, right: Any) -> bool:
    answer = _plain(answer)
    if isinstance(right, list | tuple):
        if not isinstance(answer, list | tuple) or len(answer) != len(right):
            return False
        return all(map(_same, answer, right))
    if isinstance(right, float) and isinstance(answer, int | float):
        return math.isclose(answer, right, rel_tol=2e-3, abs_tol=1e-6)
    return bool(answer == right)
