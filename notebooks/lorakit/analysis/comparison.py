"""What a report says about several runs: which can be compared, and whether their difference is real."""

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from .held_out import Score, final_score
from .noise import UNPAIRED, CannotTell, Difference, difference
from .runs import Run
from .sweep import Sweep
from .verdict import Verdict

QUESTION = "Is the difference real"

# An input, what to call it, and what it means for runs that differ in it.
_OTHER_INPUTS = {
    "reward": ("reward", "Their scores measure different things, so they are not ranked."),
    "eval_dataset": ("held-out problems", "Their held-out scores are not ranked."),
    "dataset": ("training problems", "Their training rewards cannot be compared."),
}


class Side(NamedTuple):
    """What is compared: a row's runs that have a final score, one for each seed."""

    label: str
    runs: list[Run]
    scores: list[Score]

    @property
    def mean(self) -> float:
        return fmean(score.reward or 0 for score in self.scores)


def comparisons(sweep: Sweep) -> list[Verdict]:
    found = [_other_inputs(sweep)]
    found += [ranking(sides) for sides in _comparable(sweep) if len(sides) > 1]
    found.append(_left_out(sweep))
    return [verdict for verdict in found if verdict]


def _other_inputs(sweep: Sweep) -> Verdict | None:
    what_differs, reasons = [], []
    for key, (what, consequence) in _OTHER_INPUTS.items():
        labels = defaultdict(list)
        for row in sweep.rows:
            if row.runs[0].recipe.get(key) not in (None, ""):
                labels[sweep.versions[key][row.places[0]]].append(row.label)
        if len(labels) > 1:
            camps = " against ".join(" and ".join(alike) for alike in labels.values())
            what_differs.append(what)
            reasons.append(f"These differ in their {what}: {camps}. {consequence}")
    if not reasons:
        return None
    if what_differs == ["training problems"]:  # held-out scores can still be compared
        return Verdict("The runs differ in", what_differs[0], reasons)
    advice = "to compare the adapters, score them with one reward on one set of problems."
    return Verdict("The runs differ in", ", ".join(what_differs), reasons, "bad", advice)


def _comparable(sweep: Sweep) -> list[list[Side]]:
    """The rows that have the same reward and held-out problems. If there is one row, its runs are compared."""
    if len(sweep.rows) > 1:
        candidates = [(row.label, row.places) for row in sweep.rows]
    else:
        candidates = [(run.name, [place]) for place, run in enumerate(sweep.runs)]
    groups = defaultdict(list)
    for label, places in candidates:
        side = _side(label, [sweep.runs[place] for place in places])
        if side.runs:
            test = tuple(sweep.versions[key][places[0]] for key in ("reward", "eval_dataset"))
            groups[test].append(side)
    return list(groups.values())


def _side(label: str, runs: list[Run]) -> Side:
    # A repeat of a seed, or a copy of its folder, would hide the spread between seeds.
    by_seed: dict[object, tuple[Run, Score]] = {}
    for run in runs:
        if run.recipe and (score := final_score(run)):
            by_seed.setdefault(run.recipe.get("seed"), (run, score))
    return Side(label, [run for run, _ in by_seed.values()], [score for _, score in by_seed.values()])


def ranking(sides: list[Side]) -> Verdict:
    """The side with the highest score against each of the others."""
    best, *others = sorted(sides, key=lambda side: side.mean, reverse=True)
    pairs = math.comb(len(sides), 2)  # the best was chosen after the fact, so any pair might have been shown
    reasons, gaps = [], []
    for other in others:
        try:
            gap = difference(best.scores, other.scores, pairs)
        except CannotTell as reason:
            reasons.append(f"{best.label} cannot be tested against {other.label}, because {reason}.")
        else:
            gaps.append(gap)
            reasons.append(_sentence(best, other, gap))
    if not gaps:
        return Verdict(QUESTION, "unknown", reasons)

    if pairs > 1:
        reasons.append(f"The intervals are widened to hold for all {pairs} pairs together.")
    if not all(gap.paired for gap in gaps):
        reasons.append(UNPAIRED)
    reasons += _about_seeds(sides) + _unequal_conditions(sides)
    real = sum(gap.is_real for gap in gaps)
    if not real:
        return Verdict(QUESTION, "not shown, it is within noise", reasons)
    beaten = "" if real == len(others) else f" than {real} of the {len(others)} others"
    return Verdict(QUESTION, f"yes, {best.label} scores higher{beaten}", reasons)


def _sentence(best: Side, other: Side, gap: Difference) -> str:
    by = f"{abs(gap.mean):.3f} {'below' if gap.mean < 0 else 'above'}"
    return gap.judged(f"{best.label} scored {by} {other.label} on the same {gap.problems:,} held-out problems")


def _about_seeds(sides: list[Side]) -> list[str]:
    lone = [side.label for side in sides if len(side.runs) == 1]
    if len(lone) == len(sides):
        return [
            "One seed a side compares only these adapters. It cannot show that a setting is the cause, "
            "since another seed may change the order. Train three seeds of each setting to see that."
        ]
    reasons = ["Where a row has several seeds, the interval also covers the spread between them."]
    if lone:
        reasons.append(f"With one seed, {' and '.join(lone)} cannot show how far another seed would differ.")
    return reasons


def _unequal_conditions(sides: list[Side]) -> list[str]:
    scores = [score for side in sides for score in side.scores]
    runs = [run for side in sides for run in side.runs]
    conditions: dict[str, set[object]] = {
        "after different numbers of steps": {score.step for score in scores},
        "at different temperatures": {score.temperature for score in scores},
        "by different releases of the kit": {run.about.get("versions", {}).get("lorasync") for run in runs},
    }
    unequal = [how for how, values in conditions.items() if len(values) > 1]
    return [f"They were scored {how}, which may be part of the difference." for how in unequal]


def _left_out(sweep: Sweep) -> Verdict | None:
    names = [run.name for run in sweep.runs if not final_score(run)]
    if not names:
        return None
    if not any(len(run.evaluations) or run.recipe.get("eval_dataset") for run in sweep.runs):
        reason = "No run has a held-out score. A training reward describes older weights, on other problems each step."
        return Verdict(QUESTION, "unknown", [reason], next="set eval_dataset, or score the runs with `lorasync eval`.")
    reason = "A run takes part only with a reliable held-out score at its last step."
    return Verdict("Left out of the comparison", ", ".join(names), [reason])
