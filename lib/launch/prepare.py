"""Everything that can fail before a process or a Job starts, and the first files of the run folder."""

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
from ..recipe import Recipe
from ..task.data import save_problems
from .task import Say, load_task

PACKAGES = ("lorasync", "trl", "transformers", "peft", "accelerate", "torch", "math-verify", "vllm")
MAY_CHANGE_ON_RESUME = {  # where and how a run is served, as against what it learns
    "max_cost_usd",
    "expected_step_s",
    "scheduling_timeout_s",
    "poll_s",
    "trainer_flavor",
    "replica_flavor",
    "replicas",
    "replica_urls",
    "replica_token_env",
    "pip_packages",
    "gradient_checkpointing",
    "reshard_after_forward",
    "keep_checkpoints",
    "stall_s",
    "retry_s",
    "policy_check",
}


def check_same_recipe(stored: dict[str, Any], recipe: Recipe, where: object) -> None:
    old, new = Recipe(**stored).model_dump(), recipe.model_dump(exclude=MAY_CHANGE_ON_RESUME)
    if changes := [f"  {key}: was {old[key]!r}, now {new[key]!r}" for key in new if old[key] != new[key]]:
        raise InputError("\n".join([f"{where} holds a run with another recipe:", *changes, "Choose another --out."]))


def prepare(recipe: Recipe, out: Path, say: Say = print) -> dict[str, Any]:
    """Start a run folder, or check that the one there belongs to this recipe. Returns its run.json."""
    if (out / runfolder.RUN).exists():
        run = runfolder.read_run(out)
        check_same_recipe(run["recipe"], recipe, out)
        if Recipe(**run["recipe"]) != recipe:
            run["recipe"] = recipe.model_dump()
            runfolder.write_json(out / runfolder.RUN, run)
        return run
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
        raise InputError(f"{out} already holds something that is not a run. Choose a new or empty folder.")
    task = load_task(recipe, say)
    random.Random(recipe.seed).shuffle(task.problems)  # TRL reads its data set in order

    out.mkdir(parents=True, exist_ok=True)
    save_problems(task.problems, out / runfolder.PROBLEMS)
    if recipe.reward != "boxed":
        shutil.copyfile(recipe.reward.rpartition(":")[0], out / runfolder.REWARD)
    run = {
        "format": runfolder.FORMAT,
        "recipe": recipe.model_dump(),
        "problems": {"kept": len(task.problems), "too_long": task.too_long},
        **environment(),
        "attempts": [],
    }
    runfolder.write_json(out / runfolder.RUN, run)
    return run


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
