"""`lorasync eval`: scores a run's adapters after the fact, with PEFT in this process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError
from ..recipe import Recipe, changed, suggestion
from ..task import scores
from ..task.code import Code
from .task import Say, load_held_out, try_in_this_process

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

    `adapters` names folders of the run, or `base`. `changes` are recipe keys, such as `eval_samples` or `reward`.
    """
    run = Path(run).expanduser().resolve()
    if out and (Path(out).suffix.lower() != ".jsonl" or Path(out).exists()):
        raise InputError(f"The scores go to a new .jsonl file, and {out} is not one.")
    recipe = _recipe(run, changes | ({"eval_dataset": dataset} if dataset else {}))
    chosen = _choose(run, adapters)
    task, _shared = load_held_out(recipe, runfolder.read_rows(run / runfolder.PROBLEMS), say)

    held_out, rows = recipe.held_out, []
    for name in chosen:
        adapter = None if name == BASE else run / name
        groups = try_in_this_process(held_out, task, recipe.model_in(run), adapter, held_out.group_size)
        rows.append({"adapter": name, **scores.summarise(groups), "temperature": held_out.temperature})
        say(f"{name:{max(map(len, chosen))}}  {scores.describe(rows[-1])}")
        if out:
            runfolder.write_text(Path(out), runfolder.as_lines(rows))
    return rows


def _recipe(run: Path, changes: dict[str, Any]) -> Recipe:
    stored = Recipe(**runfolder.read_run(run)["recipe"])

    def copy_of(label: str) -> str:  # as it was trained with, whatever has become of the user's file
        code = Code.of(label, stored, run)
        return f"{code.path}:{code.name}" if label in stored.own_code else label

    own: dict[str, Any] = {"backend": "local", "environment": copy_of(stored.environment)}
    own |= {"reward": list(map(copy_of, stored.rewards)), "tools": list(map(copy_of, stored.tools))}
    if "reward" in changes:
        own["reward_weights"] = []
    if not (stored.eval_dataset or changes.get("eval_dataset")):
        raise InputError(f"{run} has no eval_dataset. Name the problems with --dataset.")
    return changed(stored, own | changes)


def _choose(run: Path, wanted: Sequence[str] | None) -> list[str]:
    results = [run / name for name in (runfolder.BEST, runfolder.FINAL) if runfolder.is_complete(run / name)]
    there = [BASE, *(folder.name for folder in [*runfolder.checkpoints(run), *results])]
    for name in wanted or []:
        if name not in there:
            raise InputError(f"{run} has no adapter {name!r}.{suggestion(name, there)} It has {', '.join(there)}.")
    return list(wanted or there)
