"""Several runs in one table: a row for those that differ only in seed, and a column for each setting that differs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from ..keys import Is, keys_that
from . import inputs
from .averages import ends
from .held_out import final_score, last_score
from .runs import Run
from .settings import private_settings, public_settings

MOST_COLUMNS = 6  # runs that differ in more settings are no sweep, and go by their names
FEW_RUNS = 3  # so few are easier to know by name than by setting


class Row(NamedTuple):
    """Runs that differ only in seed. `places` are their places in the sweep."""

    label: str
    places: list[int]
    runs: list[Run]
    cells: dict[str, str]  # by heading


class Sweep:
    """The runs of one report, side by side.

    `versions` has, for each input such as `reward`, a number a run: equal numbers are equal contents.
    `settings` has, for each recipe key, a text a run. Both have None for a bare log.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = list(runs)
        keys = inputs.FINGERPRINTS if len(runs) > 1 else ()  # it reads all the data, which one run can spare
        self.versions = {key: inputs.versions(runs, key) for key in keys}
        self.settings = self._settings()
        self.rows = self._rows()

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([row.cells for row in self.rows])

    def caption(self) -> str:
        caption = "The training reward is the mean of the last steps, and the held-out score is the last step's."
        if any(len(row.runs) > 1 and "±" in "".join(_results(row.runs).values()) for row in self.rows):
            caption += " A figure with ± is the mean of the row's runs, and their standard deviation."
        return caption

    def _settings(self) -> dict[str, list[str | None]]:
        recipes = [public_settings(run) for run in self.runs]
        keys = dict.fromkeys(key for recipe in recipes for key in recipe)
        found = {}
        for key in keys:
            texts = [recipe.get(key, "default") if recipe else None for recipe in recipes]
            found[key] = _told_apart(texts, self.versions[key]) if key in self.versions else texts
        return found

    def _rows(self) -> list[Row]:
        differing = [key for key, texts in self.settings.items() if len(set(texts) - {None}) > 1]
        no_part_of_the_experiment = {"seed", *keys_that(Is.CHORE)}
        differing = [key for key in differing if key not in no_part_of_the_experiment]
        groups = defaultdict(list)
        for place, run in enumerate(self.runs):
            shown = tuple(self.settings[key][place] or "not recorded" for key in differing)
            unshown = private_settings(run) if run.recipe else place  # a bare log is like no other
            groups[shown, unshown].append(place)

        too_many = len(differing) > MOST_COLUMNS
        some_look_alike = len({shown for shown, _ in groups}) < len(groups)
        few_lone_runs = len(groups) == len(self.runs) <= FEW_RUNS
        rows = []
        for (shown, _), places in groups.items():
            runs = [self.runs[place] for place in places]
            names = ", ".join(run.name for run in runs)
            cells = {} if too_many else dict(zip(differing, shown, strict=True))
            label = ", ".join(f"{key}={text}" for key, text in cells.items())
            if too_many or some_look_alike or few_lone_runs or not differing:
                label = names
                cells = {"runs": names} | cells
            rows.append(Row(label, places, runs, cells | _results(runs)))
        return rows


def _told_apart(texts: list[str | None], versions: list[int | None]) -> list[str | None]:
    """Where one name stands for different contents, as a file does that was edited, each gets its version."""
    versions_of = defaultdict(set)
    for text, version in zip(texts, versions, strict=True):
        versions_of[text].add(version)
    return [
        f"{text} (version {(version or 0) + 1})" if len(versions_of[text]) > 1 else text
        for text, version in zip(texts, versions, strict=True)
    ]


def _results(runs: list[Run]) -> dict[str, str]:
    seeds = len({run.recipe.get("seed") for run in runs})
    steps = sorted(run.last_step for run in runs)
    rewards = [stretches[1].mean for run in runs if (stretches := ends(run.metrics, "reward"))]
    seconds = [run.series("perf/step_s").mean() * run.last_step for run in runs]
    return {
        "seeds": f"{seeds}" if seeds == len(runs) else f"{seeds} in {len(runs)} runs",
        "steps done": f"{steps[0]}" if steps[0] == steps[-1] else f"{steps[0]} to {steps[-1]}",
        "training reward": _mean_and_spread(rewards, digits=3),
        "held-out score": _held_out(runs),
        "seconds": _mean_and_spread(seconds, digits=0),
    }


def _held_out(runs: list[Run]) -> str:
    finals = [score.reward for run in runs if (score := final_score(run))]
    if len(finals) == len(runs):
        return _mean_and_spread(finals, digits=3)
    if finals:
        return f"{_mean_and_spread(finals, digits=3)} ({len(finals)} of {len(runs)} runs)"
    if any(map(last_score, runs)):
        return "mostly unscored"
    return "none at the last step" if any(len(run.evaluations) for run in runs) else "none"


def _mean_and_spread(values: Sequence[float | None], digits: int) -> str:
    known = pd.Series(values, dtype=float).dropna()
    if known.empty:
        return "none"
    mean = f"{known.mean():.{digits}f}"
    return f"{mean} ± {known.std():.{digits}f}" if len(known) > 1 else mean
