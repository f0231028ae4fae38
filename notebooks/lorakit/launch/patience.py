"""Tells a run that has hung from one that is slow."""

import math
import time
from collections import deque
from typing import Any, Literal

from ..recipe import Recipe

GRACE_S = 600  # longer than the timeouts that can name a cause, such as a reward's or a load's
SLOWER = 10  # how many times the slowest of the last steps one may take, besides that
LONGEST_LOOK_S = 1  # a longer gap means that the machine slept, or that nobody was watching


class Patience:
    """Times the wait for the next step. `start_s` bounds the start-up, and `step_s` is the pace until there is one."""

    def __init__(self, recipe: Recipe, start_s: float = math.inf, step_s: float = math.inf) -> None:
        self._recipe, self._start_s, self._expected_s = recipe, start_s, step_s
        self._steps_s: deque[float] = deque(maxlen=20)
        self._awaited: Literal["its start", "its first step", "a step", "its end"] = "its start"
        self._waited_s, self._looked = 0.0, time.monotonic()

    def started(self) -> None:
        self._awaited, self._waited_s = "its first step", 0

    def stepped(self, row: dict[str, Any]) -> None:
        self._steps_s.append(max(self._waited_s, row.get("perf/step_s") or 0))
        self._awaited, self._waited_s = "a step" if row["step"] < self._recipe.steps else "its end", 0

    def evaluating(self) -> None:
        self._waited_s = 0

    def complaint(self) -> str | None:
        """Why the run should be ended, if it should. Time passes only while this is being asked."""
        now = time.monotonic()
        self._waited_s += min(now - self._looked, LONGEST_LOOK_S)
        self._looked = now
        if self._waited_s <= (limit_s := self._limit_s()):
            return None
        return f"The run was ended after waiting {limit_s:.0f} s for {self._awaited}. To wait on, raise step_timeout_s."

    def _limit_s(self) -> float:
        if self._awaited == "its start":
            return max(self._recipe.step_timeout_s, self._start_s)
        limit_s = self._recipe.step_timeout_s or GRACE_S + SLOWER * max(self._steps_s, default=self._expected_s)
        return limit_s if self._awaited == "a step" else max(limit_s, GRACE_S)
