"""Everything that can fail before a process or a Job starts, and the first files of the run folder."""

import os
import platform
import random
import shutil
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError
from ..train.data import Problem, load_problems, save_problems, that_fit
from ..train.user_reward import FileReward
from .recipe import Recipe

PACKAGES = ("lorasync", "trl", "transformers", "peft", "accelerate", "torch", "math-verify", "vllm")
MAY_CHANGE_ON_RESUME = {"max_cost_usd", "scheduling_timeout_s", "replica_urls", "replica_token_env"}

Say = Callable[[str], object]


def check_same_recipe(stored: dict[str, Any], recipe: Recipe, where: object) -> None:
    old, new = Recipe(**stored).model_dump(), recipe.model_dump(exclude=MAY_CHANGE_ON_RESUME)
    if changes := [f"  {key}: was {old[key]!r}, now {new[key]!r}" for key in new if old[key] != new[key]]:
        raise InputError("\n".join([f"{where} holds a run with another recipe:", *changes, "Choose another --out."]))


def prepare(recipe: Recipe, out: Path, say: Say = print) -> dict[str, Any]:
    """Start a run folder, or check that the one there belongs to this recipe. Returns its run.json."""
    if (out / runfolder.RUN).exists():
        run = runfolder.read_run(out)
        check_same_recipe(run["recipe"], recipe, out)
        return run
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
        raise InputError(f"{out} already holds something that is not a run. Choose a new or empty folder.")
    problems = load_problems(recipe.dataset_source, recipe.split)
    tokenizer = _tokenizer(recipe)
    kept = that_fit(problems, tokenizer, recipe.context, recipe.max_tokens)
    random.Random(recipe.seed).shuffle(kept)  # TRL reads its data set in order
    if recipe.reward != "boxed":
        _try_reward(recipe.reward, kept[0], tokenizer)
    say(f"{len(kept):,} problems; {len(problems) - len(kept):,} left out as too long for the context.")

    out.mkdir(parents=True, exist_ok=True)
    save_problems(kept, out / runfolder.PROBLEMS)
    if recipe.reward != "boxed":
        shutil.copyfile(recipe.reward.rpartition(":")[0], out / runfolder.REWARD)
    run = {
        "format": runfolder.FORMAT,
        "recipe": recipe.model_dump(),
        "problems": {"kept": len(kept), "too_long": len(problems) - len(kept)},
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


def _tokenizer(recipe: Recipe) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(recipe.model_source)
        tokenizer = AutoTokenizer.from_pretrained(recipe.model_source)
    except (OSError, ValueError) as error:
        raise InputError(f"model={recipe.model} is neither a model folder nor a Hub model in reach: {error}") from error
    if not tokenizer.chat_template:
        raise InputError(f"model={recipe.model} has no chat template, which TRL's rollout worker needs.")
    if recipe.context > (limit := getattr(config, "max_position_embeddings", recipe.context)):
        raise InputError(f"context={recipe.context} is more than the {limit} positions of {recipe.model}.")
    return tokenizer


def _try_reward(source: str, problem: Problem, tokenizer: Any) -> None:
    path, _, name = source.rpartition(":")
    texts = [f"\\boxed{{{problem['answer']}}}", ""]  # a model may well answer with nothing
    try:
        rewards = FileReward(path, name)(
            prompts=[problem["prompt"]] * 2,
            completions=[[{"role": "assistant", "content": text}] for text in texts],
            completion_ids=[[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts],
            answer=[problem["answer"]] * 2,
        )
        if len([value is None or float(value) for value in rewards]) != len(texts):
            raise ValueError("it must return one number for each completion")
    except Exception as error:
        raise InputError(f"reward={source} failed on a sample: {type(error).__name__}: {error}") from error
