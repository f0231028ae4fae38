"""`lorasync filter`: keeps the problems that a model solves only some of the time."""

import math
from pathlib import Path
from statistics import fmean

from ..errors import InputError, RunError
from ..recipe import Recipe
from ..task.data import save_problems
from ..task.lengths import Say
from ..task.scores import Try, is_reliable, summarise
from .init_adapter import adapter_files
from .scoring import device_for, progress, try_in_this_process
from .task import load_task


def filter_problems(
    recipe: Recipe,
    out: str | Path,
    *,
    samples: int = 16,
    low: float = 0.2,
    high: float = 0.8,
    say: Say = print,
) -> list[float]:
    """Write the problems that the recipe's model solves in `low` to `high` of its tries. Returns every pass rate.

    The file has the recipe's column names, so only `dataset` has to change.
    """
    out = Path(out)
    if samples < 2 or not 0 <= low <= high <= 1:
        raise InputError("Filtering needs at least 2 samples a problem, and 0 <= low <= high <= 1.")
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out, or delete it.")
    if out.suffix.lower() != ".jsonl":
        raise InputError(f"The kept problems go to a new .jsonl file, and {out} is not one.")
    device_for(recipe)  # refuses a missing one at once
    checked = load_task(recipe, say)
    out.parent.mkdir(parents=True, exist_ok=True)

    adapter = next((file.parent for file in adapter_files(recipe).values()), None)
    shown = progress(len(checked.problems), say)
    groups = try_in_this_process(recipe, checked, recipe.model_source, adapter, samples, on_group=shown)
    if not is_reliable(figures := summarise(groups)):
        raise RunError(f"The reward gave None to {figures['unscored']:.0%} of the replies, so nothing was filtered.")
    rates = [_pass_rate(group) for group in groups]

    names = {"prompt": recipe.prompt_column or "prompt", "answer": recipe.answer_column or "answer"}
    kept = [
        {names.get(key, key): value for key, value in problem.items()} | {"pass_rate": rate}
        for problem, rate in zip(checked.problems, rates, strict=True)
        if low <= rate <= high
    ]
    too_hard, too_easy = sum(rate < low for rate in rates), sum(rate > high for rate in rates)
    counts = f"{too_hard:,} were too hard and {too_easy:,} too easy"
    if unscored := sum(map(math.isnan, rates)):
        counts += f", and the reward could not score {unscored:,}"
    if not kept:
        raise InputError(f"No problem is solved in {low:.0%} to {high:.0%} of tries: {counts}.")
    save_problems(kept, out)
    say(f"Kept {len(kept):,} of {len(rates):,} problems: {counts}.")
    return rates


def _pass_rate(group: list[Try]) -> float:
    """Among the replies that were scored. NaN if none was."""
    solved = [one.solved for one in group if one.reward is not None]
    return fmean(solved) if solved else math.nan
