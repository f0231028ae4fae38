"""Everything that can fail before a process or a Job starts, and the first files of the run folder."""

import os
import platform
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import runfolder
from ..cores import usable_cores
from ..keys import BUILT_IN, Recipe
from ..runfolder import RunFolder
from ..runfolder.files import digest
from ..task.data import Problem, save_problems
from ..task.lengths import Say
from ..task.own_files import own_files
from ..task.stored_problems import training_order
from . import inputs, lock, resume
from .init_adapter import adapter_files
from .resume import Decision, Next
from .task import load_sets

PACKAGES = ("lorasync", "trl", "transformers", "peft", "accelerate", "torch", "math-verify", "vllm")


def prepare(recipe: Recipe, out: Path, say: Say = print) -> RunFolder:
    """Start a run folder, or check that the one there belongs to this recipe."""
    run = RunFolder(out)
    with lock.only_user_of(out):
        carry_out(resume.decide(recipe, run, say), run, say)
    return run


def carry_out(decision: Decision, run: RunFolder, say: Say) -> None:
    """For a caller that holds the folder's lock."""
    if decision.next is Next.START:
        _create(decision.recipe, run, say)
    else:
        resume.record(decision, run)


def begin_attempt(run: RunFolder, say: Say) -> Path | None:
    """Note in run.json that training starts, here. Returns the checkpoint to resume from."""
    checkpoint = run.last_checkpoint
    if checkpoint:
        say(f"Resuming from {checkpoint.name}.")
    attempt = {"started": round(time.time(), 3), "resumed_from": checkpoint and checkpoint.name}
    run.update(**environment(), attempts=[*run.about["attempts"], attempt])
    return checkpoint


def environment() -> dict[str, Any]:
    versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    hardware = {"system": platform.system(), "machine": platform.machine(), "cpus": usable_cores()}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "hardware": hardware | {"accelerator": os.environ.get("ACCELERATOR")},
    }


def _create(recipe: Recipe, run: RunFolder, say: Say) -> None:
    data = inputs.data_digests(recipe)  # first: an edit during the checks must not pass for what was read
    sets, counts = _checked_problems(recipe, say)
    code = own_files(recipe)
    copies = code.files | adapter_files(recipe)
    if recipe.model not in BUILT_IN:
        copies |= inputs.model_files(recipe)

    with tempfile.TemporaryDirectory() as scratch, runfolder.writing(run.path):
        saved = {name: Path(scratch, name) for name in sets}
        for name, problems in sets.items():
            save_problems(problems, saved[name])
        about = {
            "recipe": recipe.model_dump(),
            "model_revision": inputs.model_revision(recipe),
            "inputs": data | {name: digest(file) for name, file in copies.items()},
            "problem_sets": {name: digest(file) for name, file in saved.items()},
            "code": code.mains,
            **counts,
            **environment(),
            "attempts": run.about["attempts"] if run.exists else [],  # they keep the adapters' names apart
        }
        run.create(about, copies | saved)


def _checked_problems(recipe: Recipe, say: Say) -> tuple[dict[str, list[Problem]], dict[str, Any]]:
    """Each set by the name of its file, and their counts for run.json."""
    training, held_out, taken_out = load_sets(recipe, say)
    order = training_order(len(training.problems), recipe.seed)
    sets = {runfolder.PROBLEMS: [training.problems[place] for place in order]}
    counts = {"problems": {"kept": len(training.problems), "too_long": training.too_long}}
    if held_out:
        sets[runfolder.EVAL_PROBLEMS] = held_out.problems
        counts["problems"]["held_out"] = taken_out
        counts["held_out"] = {"kept": len(held_out.problems), "too_long": held_out.too_long, "also_in_training": 0}
    return sets, counts
