"""Scores a model or an adapter in this process, with no server: `lorasync eval` and `lorasync filter`."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import runfolder
from ..devices import find_card, require_card
from ..errors import InputError
from ..imports import whole_imports
from ..recipe import Recipe, changed, suggestion
from ..task import scores
from ..task.data import save_problems
from ..task.replies import stop_tokens
from ..task.scores import Try
from ..task.tools import Toolbox
from .init_adapter import adapter_files
from .task import Say, Task, _chat, load_held_out, load_task

BASE = "base"


@whole_imports()
def try_in_this_process(
    recipe: Recipe, task: Task, model: str, adapter: Path | None, samples: int, **options: Any
) -> list[list[Try]]:
    """Each problem's tries, with the template, sampling and tools that training has. `options` are `sample_tries`'s."""
    import torch

    from ..task.evaluate import load_policy, sample_tries

    device = _device_for(recipe)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a kernel for each new shape
    policy, tokenizer = load_policy(model, adapter, recipe.model_revision)
    options.setdefault("batch_size", max(1, 65_536 // recipe.context))
    options |= recipe.model_dump(include={"max_tokens", "temperature", "seed", "solved_by"})
    options |= {"samples": samples, "reward": task.reward, "sampling": recipe.sampling, "toolbox": Toolbox(recipe)}
    chat = _chat(recipe, tokenizer, stop_tokens(tokenizer, policy.generation_config))
    groups = sample_tries(policy.to(device), tokenizer, task.problems, chat=chat, **options)
    if device != "cpu":  # a notebook goes on to start a run, which needs the card's memory
        policy.to("meta")
        torch.get_device_module(device).empty_cache()
    return groups


def _device_for(recipe: Recipe) -> str:
    """A recipe for vLLM, as every one for Jobs is, may still be tried on a laptop's CPU."""
    if recipe.engine == "vllm" and not find_card(recipe.device):
        return "cpu"
    require_card(recipe.device)
    return recipe.device


def filter_problems(
    recipe: Recipe, out: str | Path, *, samples: int = 16, low: float = 0.2, high: float = 0.8, say: Say = print
) -> list[float]:
    """Write the problems that the recipe's model solves in `low` to `high` of its tries. Returns every pass rate.

    The file has the recipe's column names, so only `dataset` has to change.
    """
    out = Path(out)
    if samples < 2 or not 0 <= low <= high <= 1:
        raise InputError("Filtering needs at least 2 samples a problem, and 0 <= low <= high <= 1.")
    if out.suffix.lower() != ".jsonl" or out.exists():
        raise InputError(f"The kept problems go to a new .jsonl file, and {out} is not one.")
    _device_for(recipe)
    task = load_task(recipe, say)
    out.parent.mkdir(parents=True, exist_ok=True)
    start = next((file.parent for file in adapter_files(recipe).values()), None)
    groups = try_in_this_process(recipe, task, recipe.model_source, start, samples, on_group=_progress(task, say))
    rates = [sum(one.solved for one in group) / samples for group in groups]
    names = {"prompt": recipe.prompt_column or "prompt", "answer": recipe.answer_column or "answer"}
    kept = [
        {names.get(key, key): value for key, value in problem.items()} | {"pass_rate": rate}
        for problem, rate in zip(task.problems, rates, strict=True)
        if low <= rate <= high
    ]
    counts = f"{sum(rate < low for rate in rates):,} were too hard and {sum(rate > high for rate in rates):,} too easy"
    if not kept:
        raise InputError(f"No problem is solved in {low:.0%} to {high:.0%} of tries: {counts}.")
    save_problems(kept, out)
    say(f"Kept {len(kept):,} of {len(rates):,} problems: {counts}.")
    return rates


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
    recipe = recipe_of(run, changes | ({"eval_dataset": dataset} if dataset else {}))
    if not recipe.eval_dataset:
        raise InputError(f"{run} has no eval_dataset. Name the problems with --dataset.")
    chosen = _choose(run, adapters)
    task, _shared = load_held_out(recipe, runfolder.read_rows(run / runfolder.PROBLEMS), say)

    held_out, rows = recipe.held_out, []
    for name in chosen:
        adapter = None if name == BASE else run / name
        shown = _progress(task, say)
        groups = try_in_this_process(held_out, task, recipe.model_source, adapter, held_out.group_size, on_group=shown)
        rows.append({"adapter": name, **scores.summarise(groups), "temperature": held_out.temperature})
        say(f"{name:{max(map(len, chosen))}}  {scores.describe(rows[-1])}")
        if out:
            runfolder.write_text(Path(out), runfolder.as_lines(rows))
    return rows


def _progress(task: Task, say: Say) -> Callable[..., object]:
    line = "Tried {n:,} of {total:,} problems."
    bar = tqdm(total=len(task.problems), bar_format=line, mininterval=30, miniters=1, file=io.StringIO())
    return lambda *_: bar.update() and say(str(bar))  # `update` is true when a line is due


def recipe_of(run: Path, changes: dict[str, Any]) -> Recipe:
    folder = runfolder.RunFolder(run)
    folder.check_copies()
    stored = folder.recipe
    own: dict[str, Any] = {"backend": "local"}
    if not find_card(stored.device):  # the run may have been trained on another machine
        own["device"] = "cpu"
    if "reward" in changes:
        own |= {"reward_weights": [], "solved_by": ""}
    return changed(stored, own | changes)


def _choose(run: Path, wanted: Sequence[str] | None) -> list[str]:
    places = [run, *sorted(run.glob("ended-at-*"))]
    results = [place / name for place in places for name in (runfolder.BEST, runfolder.FINAL)]
    results = [folder for folder in results if all((folder / name).exists() for name in runfolder.ADAPTER_FILES)]
    there = [BASE, *(folder.relative_to(run).as_posix() for folder in [*runfolder.checkpoints(run), *results])]
    for name in wanted or []:
        if name not in there:
            raise InputError(f"{run} has no adapter {name!r}.{suggestion(name, there)} It has {', '.join(there)}.")
    return list(wanted or there)
