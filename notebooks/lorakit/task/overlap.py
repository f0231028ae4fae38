"""Finds the problems that a training set and a held-out set share."""

from collections.abc import Sequence

from .data import ASK_FOR_BOX
from .lengths import Problem


def are_among(
    problems: Sequence[Problem],
    others: Sequence[Problem],
    has_environment: bool,
    suffixes: Sequence[str] = (),
) -> list[bool]:
    """For each problem, whether one of the others asks the same.

    Spacing, letter case, the request for a box and `suffixes` make no difference.
    Nor does the system message, unless both sets vary it, so that it is part of the question.
    """
    with_system = all(len(set(map(_system_message, each))) > 1 for each in (problems, others))

    def question(problem: Problem) -> str:
        messages = [message for message in problem["prompt"] if with_system or message["role"] != "system"]
        said = [str(message["content"]) for message in messages or problem["prompt"]]
        for suffix in (ASK_FOR_BOX, *suffixes):
            said = [text.removesuffix(suffix) for text in said]
        if has_environment:  # its `reset` makes the task from the other columns
            columns = sorted(problem.keys() - {"prompt", "pass_rate"})
            said += [f"{name}={problem[name]}" for name in columns if problem[name] is not None]
        return " ".join(" ".join(said).casefold().split())

    known = set(map(question, others))
    return [question(problem) in known for problem in problems]


def _system_message(problem: Problem) -> str:
    first = problem["prompt"][0]
    return first["content"] if first["role"] == "system" else ""
