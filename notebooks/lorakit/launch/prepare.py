"""Everything that can fail before a process or a Job starts, and the first files of the run folder."""

import contextlib
import hashlib
import os
import platform
import random
import shutil
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError
from ..presets import for_a_real_model
from ..recipe import BUILT_IN, Recipe
from ..task.code import files_to_ship
from ..task.data import save_problems
from ..task.evaluator import Evaluator
from ..trl_fields import depends_on_steps
from . import lock
from .init_adapter import adapter_files
from .task import Say, load_held_out, load_task

PACKAGES = ("lorasync", "trl", "transformers", "peft", "accelerate", "torch", "math-verify", "vllm")
MAY_CHANGE_ON_RESUME = {  # where and how a run is served, as against what it learns
    *("trainer_flavor", "replica_flavor", "replicas", "replica_urls", "replica_token_env", "transport"),
    *("gradient_checkpointing", "reshard_after_forward", "attention", "pip_packages"),
    *("max_cost_usd", "expected_step_s", "scheduling_timeout_s", "step_timeout_s", "tool_timeout_s"),
    *("poll_s", "stall_s", "retry_s", "policy_check", "eval_every", "keep_rollouts", "keep_checkpoints"),
}
_START_ANEW = "To train further, start a run in another --out, with this one's adapter as init_adapter."


def check_same_recipe(stored: dict[str, Any], recipe: Recipe, where: object) -> None:
    before = Recipe(**stored)
    old, new = before.model_dump(), recipe.model_dump(exclude=MAY_CHANGE_ON_RESUME | {"steps"})
    if changes := [f"  {key}: was {old[key]!r}, now {new[key]!r}" for key in new if old[key] != new[key]]:
        raise InputError("\n".join([f"{where} holds a run with another recipe:", *changes, "Choose another --out."]))
    if recipe.steps != before.steps and depends_on_steps(recipe.trl):
        raise InputError(f"The learning rate of {where} has a schedule made for {before.steps} steps. {_START_ANEW}")


def _has_trained(out: Path) -> bool:
    has_steps = any(runfolder.each_row(out / runfolder.METRICS))
    return has_steps or bool(runfolder.checkpoints(out)) or (out / runfolder.FINAL).exists()


def _as_begun(recipe: Recipe, out: Path, say: Say) -> Recipe:
    """Release 0.2 had other defaults for a real model. A run that trained with those goes on with them."""
    if recipe.model in BUILT_IN or not recipe.share_prompts or not _has_trained(out):
        return recipe
    stored = Recipe(**runfolder.read_run(out)["recipe"])
    if stored.share_prompts:
        return recipe
    defaults = for_a_real_model(recipe.device, recipe.max_tokens)
    by_default = {key for key, value in defaults.items() if getattr(recipe, key) == value}
    say(f"{out} keeps the learning rate, batch and sync that it began with.")
    return recipe.model_copy(update=stored.model_dump(include=by_default))


def going_on(run: dict[str, Any], recipe: Recipe, checkpoint: int, has_final: bool, where: object) -> dict[str, Any]:
    """A run.json with this recipe, whose `steps` may be new. `checkpoint` is the step of the last whole one."""
    ended_at = runfolder.final_step(run) if has_final else 0
    if has_final and recipe.steps != run["recipe"]["steps"]:
        run = run | {"final_step": ended_at}
    if recipe.steps < max(checkpoint, ended_at):
        raise InputError(f"{where} has trained {max(checkpoint, ended_at)} steps, so steps cannot be {recipe.steps}.")
    if checkpoint < ended_at < recipe.steps:
        raise InputError(f"{where} has lost checkpoint-{ended_at}, and with it the optimiser's state. {_START_ANEW}")
    return run | {"recipe": recipe.model_dump()}


def input_digests(recipe: Recipe) -> dict[str, str]:
    """A digest of each file of the user's that a run is made from, by recipe key or path. A missing file has none."""
    sets = {"dataset": recipe.dataset, "eval_dataset": recipe.eval_dataset}
    paths = {key: Path(source) for key, source in sets.items() if source not in ("", *BUILT_IN)}
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # the check of the code will say what is wrong
        paths |= {str(file): file for file in files_to_ship(recipe).values()}
    paths |= {file: Path(file) for file in (source.rpartition(":")[0] for source in recipe.own_code)}
    if len(recipe.rewards) == 1 and recipe.rewards[0] in recipe.own_code:
        paths["reward"] = paths.pop(recipe.rewards[0].rpartition(":")[0])
    return {key: _digest(path) for key, path in paths.items() if path.exists()}


def check_same_inputs(stored: dict[str, Any], new: dict[str, Any], where: object) -> None:
    """Both are the contents of a run.json. A file that either has no digest of counts as unchanged."""
    old_digests, new_digests = stored.get("inputs", {}), new.get("inputs", {})
    for key, digest in new_digests.items():
        if old_digests.get(key, digest) != digest:
            file = new["recipe"].get(key, key)
            if key == "reward":
                file = Recipe(**new["recipe"]).rewards[0].rpartition(":")[0]
            cure = "To train on the new file, choose another --out; to go on with that run, undo the change."
            raise InputError(f"{file} has changed since {where} was trained on it. {cure}")


def check_same_run(recipe: Recipe, out: Path) -> None:
    """Refuse to take the run in `out` for this recipe's, if its settings or the user's files differ."""
    stored = runfolder.read_run(out)
    check_same_recipe(stored["recipe"], recipe, out)
    if "inputs" not in stored and (out / runfolder.REWARD).exists():  # release 0.1 kept no digests
        stored["inputs"] = {"reward": _digest(out / runfolder.REWARD)}
    for key in stored.get("inputs", {}).keys() & {"dataset", "eval_dataset"}:
        folder = Path(getattr(recipe, key))
        if folder.is_dir() and stored["inputs"][key] == _digest(folder, as_in_0_2=True):
            del stored["inputs"][key]
    check_same_inputs(stored, {"recipe": recipe.model_dump(), "inputs": input_digests(recipe)}, out)


def prepare(recipe: Recipe, out: Path, say: Say = print, *, start_over: bool = False) -> dict[str, Any]:
    """Start a run folder, or check that the one there belongs to this recipe. Returns its run.json.

    A run that has trained no step takes edited files, and with `start_over` another recipe too.
    """
    with lock.only_user_of(out):
        return prepare_locked(recipe, out, say, start_over=start_over)


def prepare_locked(recipe: Recipe, out: Path, say: Say, *, start_over: bool) -> dict[str, Any]:
    """`prepare`, for a caller that holds the folder's lock."""
    if not (out / runfolder.RUN).exists():
        return _fill(recipe, out, [], say)
    run = runfolder.read_run(out)
    if not start_over:
        check_same_recipe(run["recipe"], recipe, out)
    checkpoint, trained = runfolder.step_of(runfolder.last_checkpoint(out)), _has_trained(out)
    try:
        check_same_run(recipe, out)
    except InputError:
        if trained:
            raise
        say(f"{out} has trained no step, so it takes your changes.")
        return _fill(recipe, out, run["attempts"], say)
    if not trained and (out / runfolder.STAGING).exists():  # the last `_fill` was cut short
        return _fill(recipe, out, run["attempts"], say)
    if Recipe(**run["recipe"]) != recipe:
        has_final = runfolder.is_complete(out / runfolder.FINAL)
        if recipe.backend == "jobs":  # its checkpoints are in the bucket, where the launcher looks
            checkpoint = runfolder.final_step(run) if has_final else 0
        run = going_on(run, recipe, checkpoint, has_final, out)
        runfolder.write_json(out / runfolder.RUN, run)
        if recipe.backend == "local" and runfolder.is_finished(out):
            _forget_later_steps(recipe, out)
    return run


def _forget_later_steps(recipe: Recipe, out: Path) -> None:
    """An attempt to go further is given up. The run counts as finished again, so no trainer can be left to do this."""
    if recipe.eval_dataset:
        Evaluator(recipe, out, server="").resume(recipe.steps)
    for file in filter(Path.exists, [out / runfolder.METRICS, out / runfolder.ROLLOUTS]):
        kept = (row for row in runfolder.each_row(file, skip_broken=True) if row["step"] <= recipe.steps)
        runfolder.write_text(file, runfolder.as_lines(kept))


def _fill(recipe: Recipe, out: Path, attempts: list[Any], say: Say) -> dict[str, Any]:
    """Check the task and write its files. They are staged, so that a full disk leaves nothing half done."""
    run = {"format": runfolder.FORMAT, "recipe": recipe.model_dump(), "inputs": input_digests(recipe)}
    task = load_task(recipe, say)
    copies = files_to_ship(recipe) | adapter_files(recipe)
    random.Random(recipe.seed).shuffle(task.problems)  # TRL reads its data set in order
    sets = {runfolder.PROBLEMS: task.problems}
    run["problems"] = {"kept": len(task.problems), "too_long": task.too_long}
    if recipe.eval_dataset:
        held_out, shared = load_held_out(recipe, task.problems, say)
        sets[runfolder.EVAL_PROBLEMS] = held_out.problems
        run["held_out"] = {"kept": len(held_out.problems), "too_long": held_out.too_long, "also_in_training": shared}
    run |= environment() | {"attempts": attempts}

    staging = out / runfolder.STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    with runfolder.writing(out):
        for name, problems in sets.items():
            save_problems(problems, staging / name)
        for name, file in copies.items():
            runfolder.copy(file, staging / name)
        runfolder.write_json(staging / runfolder.RUN, run)
    for name in (runfolder.EVAL, runfolder.EVAL_ROLLOUTS, runfolder.EVAL_PROBLEMS, runfolder.REWARD):  # the old task's
        (out / name).unlink(missing_ok=True)
    for name in (runfolder.BEST, runfolder.CODE, runfolder.INIT):
        shutil.rmtree(out / name, ignore_errors=True)
    for name in (*runfolder.INPUTS, runfolder.RUN):
        if (staging / name).exists():
            (staging / name).replace(out / name)
    staging.rmdir()
    return run


def _digest(path: Path, as_in_0_2: bool = False) -> str:
    """Of a file, or of the visible files in a folder. Release 0.2 also looked inside hidden folders."""
    digest = hashlib.sha256()
    inside = [file for file in sorted(path.rglob("[!.]*")) if file.is_file()]
    visible = [file for file in inside if as_in_0_2 or not any(part[0] == "." for part in file.relative_to(path).parts)]
    for file in visible if path.is_dir() else [path]:
        with file.open("rb") as content:
            hashlib.file_digest(content, lambda: digest)
    return digest.hexdigest()


def begin_attempt(out: Path, say: Say) -> Path | None:
    """Note in run.json that training starts, here. Returns the checkpoint to resume from."""
    run = runfolder.read_run(out) | environment()
    checkpoint = runfolder.last_checkpoint(out)
    if checkpoint:
        say(f"Resuming from {checkpoint.name}.")
    run["attempts"].append({"started": round(time.time(), 3), "resumed_from": checkpoint and checkpoint.name})
    runfolder.write_json(out / runfolder.RUN, run)
    return checkpoint


def environment() -> dict[str, Any]:
    versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    hardware = {"system": platform.system(), "machine": platform.machine(), "cpus": os.cpu_count()}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "hardware": hardware | {"accelerator": os.environ.get("ACCELERATOR")},
    }
