"""Whether a difference between held-out scores is more than noise. It knows nothing of runs or their files.

Noise has two sources: which problems were drawn and how their tries fell, and the seed of the training.
Each gets a margin from Student's t, and the margins add as independent errors do.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .held_out import Score

CHANCE = 0.05  # of calling equal policies different
UNPAIRED = "The records lack each problem's score, so the interval is not paired, and is wider than it need be."


class CannotTell(Exception):
    """The scores allow no honest interval. The message says why, and fits after "because"."""


class Difference(NamedTuple):
    """How much higher one side scored than the other, give or take `margin`."""

    mean: float
    margin: float
    problems: int
    paired: bool  # problem by problem, which takes the problems' difficulty out of the margin

    @property
    def is_real(self) -> bool:
        return abs(self.mean) > self.margin

    def judged(self, fact: str) -> str:
        """A sentence that states the difference, with its interval and what that means."""
        interval = f"95% interval {self.mean - self.margin:+.3f} to {self.mean + self.margin:+.3f}"
        return f"{fact} ({interval}). That is {'more than' if self.is_real else 'within'} noise."


def difference(these: Sequence[Score], those: Sequence[Score], comparisons: int = 1) -> Difference:
    """`these` minus `those`. Each side has a score for each of its seeds, all on the same problems.

    If this is one of several `comparisons`, the margin widens so that all the intervals hold together.
    """
    both = [*these, *those]
    if len({score.tries for score in both}) > 1:
        # With a rare reward, the side with fewer tries would mostly seem the worse.
        raise CannotTell("they had different numbers of tries at a problem. Give both the same eval_samples")
    chance = CHANCE / comparisons
    if all(score.per_problem for score in both):
        return _paired(these, those, chance)
    return _unpaired(these, those, chance)


def _paired(these: Sequence[Score], those: Sequence[Score], chance: float) -> Difference:
    if len({len(score.per_problem or []) for score in [*these, *those]}) > 1:
        raise CannotTell("they were scored on different numbers of problems")
    table = np.array([score.per_problem for score in [*these, *those]], dtype=float)
    table = table[:, np.isfinite(table).all(axis=0)]  # the problems that every run has a score for
    problems = table.shape[1]
    _require_enough(problems, chance)

    ours, theirs = table[: len(these)], table[len(these) :]
    gaps = ours.mean(axis=0) - theirs.mean(axis=0)
    error = gaps.std(ddof=1) / math.sqrt(problems)
    # Student's t is too bold where a few problems make the whole difference, as with a rare reward.
    # So the margin also covers the problem that weighs most. For 0 and 1 this is McNemar's correction.
    heaviest = np.abs(gaps).max() or np.ptp(table)
    of_problems = t_quantile(chance, problems - 1) * error + heaviest / problems
    of_seeds = _margin_of_seeds(ours.mean(axis=1), theirs.mean(axis=1), chance)
    return Difference(float(gaps.mean()), math.hypot(of_problems, of_seeds), problems, paired=True)


def _unpaired(these: Sequence[Score], those: Sequence[Score], chance: float) -> Difference:
    both = [*these, *those]
    if any(score.error is None or score.problems is None for score in both):
        raise CannotTell("the records give no standard error over problems")
    problems = min(round((score.problems or 0) * (1 - (score.unscored or 0))) for score in both)
    _require_enough(problems, chance)

    ours, theirs = (np.array([score.reward for score in side], dtype=float) for side in (these, those))
    errors = [np.mean([score.error or 0 for score in side]) for side in (these, those)]
    of_problems = t_quantile(chance, problems - 1) * math.hypot(*errors)
    of_seeds = _margin_of_seeds(ours, theirs, chance)
    mean = float(ours.mean() - theirs.mean())
    return Difference(mean, math.hypot(of_problems, of_seeds), problems, paired=False)


def _require_enough(problems: int, chance: float) -> None:
    """With fewer, even a win on every problem comes too often by luck."""
    least = math.ceil(math.log2(2 / chance))
    if problems < least:
        raise CannotTell(f"it takes at least {least} problems with a score, and they have {problems}")


def _margin_of_seeds(ours: np.ndarray, theirs: np.ndarray, chance: float) -> float:
    """From the spread between seeds, pooled over both sides. One seed a side shows no spread."""
    freedom = len(ours) + len(theirs) - 2
    if not freedom:
        return 0.0
    variance = (len(ours) * ours.var() + len(theirs) * theirs.var()) / freedom
    error = math.sqrt(variance / len(ours) + variance / len(theirs))
    return t_quantile(chance, freedom) * error


def t_quantile(chance: float, freedom: int) -> float:
    """The value that Student's t passes, one way or the other, with this chance."""
    # With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1).
    widest = min(math.pi / 2, 10 / math.sqrt(freedom))
    edges = np.linspace(0, widest, 2001)
    middles = (edges[:-1] + edges[1:]) / 2
    below = np.cumsum(np.cos(middles) ** (freedom - 1))
    angle = np.interp(1 - chance, below / below[-1], edges[1:])
    return math.sqrt(freedom) * math.tan(angle)
