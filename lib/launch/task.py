"""A recipe's task: its problems, tokenizer and reward, each checked before anything starts."""

import ast
import importlib.util
import math
import re
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from .. import runfolder
from ..errors import InputError
from ..recipe import Recipe
from ..task.data import Problem, load_problems, prompt_ids, save_problems, that_fit
from ..task.reward import BoxedReward, score
from ..task.user_reward import FileReward
from .jobs.specs import IN_THE_IMAGE, requirements
from .services import PACKAGE

Say = Callable[[str], object]


class Task(NamedTuple):
    problems: list[Problem]
    too_long: int
    reward: Callable[..., Any]


def load_task(recipe: Recipe, say: Say = print) -> Task:
    own_reward = recipe.reward != "boxed"
    columns = recipe.model_dump(include={"subset", "prompt_column", "answer_column", "prompt_suffix"})
    problems = load_problems(recipe.dataset_source, recipe.split, own_reward=own_reward, **columns)
    tokenizer = _tokenizer(recipe)
    kept = that_fit(problems, tokenizer, recipe.context, recipe.max_tokens)
    reward: Callable[..., Any] = BoxedReward(recipe.max_tokens, tokenizer.eos_token_id)
    if own_reward:
        path, _, name = recipe.reward.rpartition(":")
        reward = FileReward(path, name)
        try:
            _check_imports(Path(path), recipe)
            _try_reward(reward, kept, tokenizer)
        except (Exception, SystemExit) as error:
            raise InputError(f"reward={recipe.reward} failed on a sample: {type(error).__name__}: {error}") from error
    elif "box" not in tokenizer.decode(prompt_ids(tokenizer, kept[0])).lower():
        say("Warning: the reward wants the answer in \\boxed{}, and no prompt asks for that. See prompt_suffix.")
    say(f"{len(kept):,} problems; {len(problems) - len(kept):,} left out as too long for the context.")
    return Task(kept, len(problems) - len(kept), reward)


def check_prepared(out: Path, say: Say = print) -> None:
    """Load a run folder's tokenizer, model configuration and problems, and call its reward, as the trainer will."""
    recipe = Recipe(**runfolder.read_run(out)["recipe"])
    if (out / runfolder.MODEL).is_dir():
        recipe = recipe.model_copy(update={"model": str(out / runfolder.MODEL)})
    tokenizer = _tokenizer(recipe)
    say(f"tokenizer and model configuration: {type(tokenizer).__name__}, {len(tokenizer):,} tokens")
    problems = runfolder.read_rows(out / runfolder.PROBLEMS)
    say(f"problems: {len(problems):,}")
    reward: Any = BoxedReward(recipe.max_tokens, tokenizer.eos_token_id)
    if recipe.reward != "boxed":
        reward = FileReward(str(out / runfolder.REWARD), recipe.reward.rpartition(":")[2])
    try:
        _try_reward(reward, problems, tokenizer)
    except (Exception, SystemExit) as error:
        raise InputError(f"reward={recipe.reward} failed on a sample: {type(error).__name__}: {error}") from error
    say(f"reward: {recipe.reward}")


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
    task = load_task(recipe, say)
    out.parent.mkdir(parents=True, exist_ok=True)
    from ..task.evaluate import load_policy, pass_rates

    policy, tokenizer = load_policy(recipe.model_source)
    sampling = recipe.model_dump(include={"max_tokens", "temperature", "seed"})
    sampling["batch_size"] = max(1, 65_536 // recipe.context)
    rates = pass_rates(
        policy.to(recipe.device), tokenizer, task.problems, samples=samples, reward=task.reward, **sampling
    )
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
    if recipe.fast_step:
        from ..train.fast_step import MODEL_TYPES

        if config.model_type not in MODEL_TYPES:
            raise InputError(f"fast_step knows {', '.join(MODEL_TYPES)}, and {recipe.model} is a {config.model_type}.")
    return tokenizer


def _try_reward(reward: FileReward, problems: list[Problem], tokenizer: Any) -> None:
    for problem in problems[:: max(1, len(problems) // 4)][:4]:
        gold = problem.get("answer", "1")
        texts = [f"\\boxed{{{gold}}}", gold, "I do not know.", ""]  # a model may well answer with any of these
        ids = [[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in texts]
        values = score(reward, problem, texts, ids)
        numbers = isinstance(values, list | tuple) or hasattr(values, "tolist")
        if not numbers or len(values) != len(texts) or any(v is not None and not math.isfinite(v) for v in values):
            raise ValueError(f"it must return one number for each of {len(texts)} completions, not {values!r:.200}")


def _check_imports(path: Path, recipe: Recipe) -> None:
    """The file travels alone, so what it imports must be installed where it runs."""
    nodes = list(ast.walk(ast.parse(path.read_bytes(), path.name)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    on_jobs = {_project(line) for line in [*IN_THE_IMAGE, *requirements(recipe).splitlines()]}
    for top in sorted({name.partition(".")[0] for name in names} - {*sys.stdlib_module_names, PACKAGE.split(".")[0]}):
        if not top or path.with_name(top).joinpath("__init__.py").exists() or path.with_name(f"{top}.py").exists():
            raise ImportError(f"it imports its neighbour {top or '.'}, but only this one file is copied")
        if recipe.backend == "jobs" and importlib.util.find_spec(top):
            projects = metadata.packages_distributions().get(top, [top])
            if not on_jobs & set(map(_project, projects)):
                raise ImportError(f"the trainer Job may lack {top}. Add it: --set pip_packages={projects[0]}")


def _project(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()
