"""`lorasync eval`: scores a run's adapters on problems that it never trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import runfolder
from ..devices import find_card
from ..errors import InputError
from ..recipe import Recipe, changed, suggestion
from ..task import scores
from ..task.lengths import Problem, Say
from ..task.overlap import are_among
from .scoring import progress, try_in_this_process
from .task import load_held_out

BASE = "base"


def evaluate_run(
    run: str | Path,
    dataset: str | Path | None = None,
    *,
    adapters: Sequence[str] | None = None,
    out: str | Path | None = None,
    say: Say = print,
    **changes: Any,
) -> list[dict[str, Any]]:
    """A row for each adapter, as in eval.jsonl but with `adapter` for `step`. The run folder is left as it is.

    `adapters` names folders of the run, or `base`. `changes` are recipe keys, such as
    `eval_samples` or `reward`.
    """
    run = Path(run).expanduser().resolve()
    if out and Path(out).exists():
        raise InputError(f"{out} already exists. Choose another --out, or delete it.")
    if out and Path(out).suffix.lower() != ".jsonl":
        raise InputError(f"The scores go to a new .jsonl file, and {out} is not one.")
    recipe = recipe_of(run, changes | ({"eval_dataset": dataset} if dataset else {}))
    if not recipe.eval_dataset:
        raise InputError(f"{run} has no eval_dataset. Name the problems with --dataset.")
    chosen = _choose(run, adapters)
    checked = load_held_out(recipe, say)
    trained_on = _trained_on(checked.problems, run, recipe, say)
    unseen = [problem for problem, is_seen in zip(checked.problems, trained_on, strict=True) if not is_seen]
    checked, held_out = checked._replace(problems=unseen), recipe.held_out

    rows: list[dict[str, Any]] = []
    width = max(map(len, chosen))
    for name in chosen:
        adapter = None if name == BASE else run / name
        shown = progress(len(unseen), say)
        groups = try_in_this_process(
            held_out, checked, recipe.model_source, adapter, held_out.group_size, on_group=shown
        )
        row = {"adapter": name, **scores.evaluation_row(groups, held_out.temperature)}
        means = iter(row["per_problem"])
        row["per_problem"] = [None if is_seen else next(means) for is_seen in trained_on]
        rows = scores.with_outages_marked([*rows, row])
        say(f"{name:{width}}  {scores.describe(rows[-1])}")
        if out:
            runfolder.write_text(Path(out), runfolder.as_lines(rows))
    if doubted := [row["adapter"] for row in rows if not row["reliable"]]:
        say(f"Too little was scored to compare {', '.join(doubted)}.")
    return rows


def recipe_of(run: Path, changes: dict[str, Any]) -> Recipe:
    """A run's recipe, to be used on this machine, with its own copies of the code and the problems."""
    folder = runfolder.RunFolder(run)
    folder.check_copies()
    stored = folder.recipe
    here: dict[str, Any] = {"backend": "local"}
    if not find_card(stored.device):  # the run may have been trained on another machine
        here["device"] = "cpu"
    if "reward" in changes:
        here |= {"reward_weights": [], "solved_by": ""}
    return changed(stored, here | changes)


def _trained_on(problems: list[Problem], run: Path, recipe: Recipe, say: Say) -> list[bool]:
    """For each problem, whether it is in the run's training set."""
    training = runfolder.read_rows(run / runfolder.PROBLEMS)
    # --set may have changed the suffix.
    suffixes = [runfolder.RunFolder(run).recipe.prompt_suffix, recipe.prompt_suffix]
    seen = are_among(problems, training, bool(recipe.environment), suffixes)
    if all(seen):
        raise InputError(f"{run} trained on every one of these problems. Name others with --dataset.")
    if any(seen):
        say(f"Left out {sum(seen):,} of the {len(seen):,} problems, since the run trained on them.")
    return seen


def _choose(run: Path, wanted: Sequence[str] | None) -> list[str]:
    places = [run, *sorted(run.glob("ended-at-*"))]
    results = [place / name for place in places for name in (runfolder.BEST, runfolder.FINAL)]
    folders = [*runfolder.checkpoints(run), *filter(_holds_an_adapter, results)]
    there = [BASE, *(folder.relative_to(run).as_posix() for folder in folders)]
    for name in wanted or []:
        if name not in there:
            raise InputError(f"{run} has no adapter {name!r}.{suggestion(name, there)} It has {', '.join(there)}.")
    return list(wanted or there)


def _holds_an_adapter(folder: Path) -> bool:
    return all((folder / name).exists() for name in runfolder.ADAPTER_FILES)
