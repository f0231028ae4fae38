"""Several runs in one table: a row for those that differ only in seed, and a column for each setting that differs."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from .. import runfolder
from ..recipe import Recipe
from .runs import Run
from .verdicts import _ends, _held_out_scores

MOST_COLUMNS = 6  # runs that differ in more settings are no sweep, and go by their names


def settings(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Each recipe key, with a text for each run: None for a run that has no recipe."""
    defaults = Recipe().model_dump()  # for a key that is newer than the run
    recipes = [defaults | run.recipe if run.recipe else {} for run in runs]
    for recipe in recipes:
        recipe |= {f"trl.{key}": value for key, value in recipe.pop("trl", {}).items()}
    found = {}
    for key in dict.fromkeys(key for recipe in recipes for key in recipe):
        texts = [_text(recipe.get(key, "default")) if recipe else None for recipe in recipes]
        # A report gets passed around, so it names local folders only where nothing else tells the runs apart.
        short = [text and re.sub(r'(^|")/[^"]*/', r"\1…/", text) for text in texts]
        found[key] = short if len(set(short)) == len(set(texts)) else texts
    return found


def _text(value: object) -> str:
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def compare(runs: Sequence[Run]) -> dict[tuple[int, ...], dict[str, str]]:
    """For each row, its runs' places in `runs`, and its cells by heading."""
    differing = {key: texts for key, texts in settings(runs).items() if len(set(texts) - {None}) > 1 and key != "seed"}
    columns = list(differing) if len(differing) <= MOST_COLUMNS else []
    groups = defaultdict(list)
    for number, run in enumerate(runs):
        texts = tuple(column[number] or "not recorded" for column in differing.values())
        # One recipe may name files that were edited between its runs. A bare log has nothing to be grouped by.
        files = runfolder.read_run(run.folder).get("inputs", {}) if run.folder and run.recipe else number
        groups[texts, json.dumps(files, sort_keys=True)].append(number)
    needs_names = len({texts for texts, _ in groups}) < len(groups) or len(columns) < len(differing)
    table = {}
    for (texts, _), numbers in groups.items():
        alike = [runs[number] for number in numbers]
        names = {"runs": ", ".join(run.name for run in alike)} if needs_names else {}
        table[tuple(numbers)] = names | dict(zip(columns, texts, strict=False)) | _results(alike)
    return table


def _results(runs: list[Run]) -> dict[str, str]:
    seeds, steps = {run.recipe.get("seed") for run in runs}, [run.metrics.index.max() for run in runs]
    return {
        "seeds": f"{len(seeds)}" if len(seeds) == len(runs) else f"{len(seeds)} in {len(runs)} runs",
        "steps done": f"{min(steps)}" if min(steps) == max(steps) else f"{min(steps)} to {max(steps)}",
        "training reward": _spread([_ends(run.series("reward"))[1] for run in runs], 3),
        "held-out score": _spread([_held_out_scores(run).reward.tail(1).mean() for run in runs], 3),
        "seconds": _spread([run.series("perf/step_s").mean() * run.metrics.index.max() for run in runs], 0),
    }


def _spread(values: list[float], digits: int) -> str:
    known = pd.Series(values, dtype=float).dropna()
    return " ± ".join(f"{figure:.{digits}f}" for figure in known.agg(["mean", "std"]).dropna()) or "none"
