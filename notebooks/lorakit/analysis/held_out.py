"""A run's held-out scores, and which of them may decide anything."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..task.scores import is_reliable
from .runs import Run


@dataclass(frozen=True)
class Score:
    """A row of eval.jsonl. None is a figure that the row lacks."""

    step: int
    reward: float | None
    error: float | None = None  # the standard error over problems
    problems: int | None = None
    tries: int | None = None  # at each problem
    temperature: float | None = None
    solved: float | None = None  # the share of the tries
    unscored: float | None = None  # likewise
    per_problem: list[float | None] | None = None
    reliable: bool = True  # if not, it is shown with a mark and decides nothing

    def __str__(self) -> str:
        error = "" if self.error is None else f" ± {self.error:.3f}"
        return f"{self.reward:.3f}{error} at step {self.step}"


def score_of(row: Mapping[str, Any]) -> Score:
    known = {name: value for name, value in row.items() if isinstance(value, list) or pd.notna(value)}
    return Score(
        step=int(known["step"]),
        reward=known.get("reward"),
        error=known.get("reward_se"),
        problems=int(known["problems"]) if "problems" in known else None,
        tries=int(known["samples"]) if "samples" in known else None,
        temperature=known.get("temperature"),
        solved=known.get("pass@1"),
        unscored=known.get("unscored"),
        per_problem=known.get("per_problem"),
        reliable="reward" in known and is_reliable(known),
    )


def scores(run: Run) -> list[Score]:
    """One for each evaluated step, in order."""
    by_step = {row["step"]: score_of(row) for row in run.evaluations.to_dict("records")}
    return [by_step[step] for step in sorted(by_step)]


def last_score(run: Run) -> Score | None:
    """The score of the weights at the run's last step, reliable or not. An earlier one never stands in for it."""
    found = scores(run)
    return found[-1] if found and found[-1].step >= run.last_step else None


def final_score(run: Run) -> Score | None:
    """The last step's score, if it is there and reliable."""
    last = last_score(run)
    return last if last and last.reliable else None


def lacks_its_last_score(run: Run) -> bool:
    """Whether the run has trained all its steps, and the evaluation that is due then is not there."""
    if not run.recipe.get("eval_dataset"):
        return False
    return run.last_step >= run.recipe["steps"] and not last_score(run)
