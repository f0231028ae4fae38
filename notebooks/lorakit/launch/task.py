"""Loads a recipe's problems, and checks them with its model and its code, before anything starts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import runfolder
from ..errors import InputError
from ..imports import whole_imports
from ..recipe import Recipe
from ..task.chat import Chat
from ..task.data import Problem, load_problems
from ..task.gold import check_gold_answers
from ..task.lengths import Say, prompt_ids, that_fit
from ..task.overlap import are_among
from ..task.stored_problems import stored_problems
from ..task.templates import refuse_templated
from .model_check import checked_tokenizer
from .reward_check import check_code, try_code


class CheckedProblems(NamedTuple):
    """The problems that fit the context, and how many did not."""

    problems: list[Problem]
    too_long: int


class Sets(NamedTuple):
    """A run's problems. `taken_out` counts the training problems that gave way to held-out ones."""

    training: CheckedProblems
    held_out: CheckedProblems | None
    taken_out: int


@whole_imports()
def load_task(recipe: Recipe, say: Say = print, *, tell_of_code: bool = True) -> CheckedProblems:
    """The problems of `dataset`.

    Raises InputError if they, the model or the user's code cannot be trained with.
    """
    problems = read_problems(recipe, say)
    tokenizer, stops = checked_tokenizer(recipe)
    check_trl_settings(recipe)
    with _refusing_only_new_problems(recipe, say):
        refuse_templated(problems, tokenizer)
    chat = chat_for(recipe, tokenizer, stops) if recipe.own_code or recipe.tools else None

    def fitting(tools: list[Any] | None) -> list[Problem]:
        options = {"tools": tools, **recipe.template_options}
        return that_fit(problems, tokenizer, recipe.context, recipe.max_tokens, say=say, **options)

    kept = fitting(None)
    if chat and (tools := check_code(recipe, chat, kept, say if tell_of_code else lambda _: None)):
        kept = fitting(tools)
    if recipe.sampling:
        effect = "replicas report other probabilities than the trainer computes. That biases `ratio` and `kl`"
        say(f"Warning: with trl.{', trl.'.join(recipe.sampling)}, {effect}, and the update a little.")
    if "boxed" in recipe.rewards:
        with _refusing_only_new_problems(recipe, say):
            _check_for_the_boxed_reward(recipe, kept, tokenizer, say)
    too_long = len(problems) - len(kept)
    say(f"{len(kept):,} problems; {too_long:,} left out as too long for the context.")
    return CheckedProblems(kept, too_long)


def load_held_out(recipe: Recipe, say: Say = print) -> CheckedProblems:
    """The problems of `eval_dataset`."""
    try:
        return load_task(recipe.held_out, lambda text: say(f"Held out: {text}"), tell_of_code=False)
    except InputError as error:
        raise InputError(f"eval_dataset: {error}") from error


def load_sets(recipe: Recipe, say: Say = print) -> Sets:
    """Both sets, with no held-out problem among those for training."""
    training = load_task(recipe, say)
    if not recipe.eval_dataset:
        return Sets(training, None, 0)
    held_out = load_held_out(recipe, say)
    shared = are_among(training.problems, held_out.problems, bool(recipe.environment))
    kept = [problem for problem, is_shared in zip(training.problems, shared, strict=True) if not is_shared]
    if not kept:
        raise InputError(
            "Every training problem is in eval_dataset too, and held-out problems are never trained on. "
            "Move some problems into a file of their own for eval_dataset, or leave that key out."
        )
    if taken_out := sum(shared):
        say(f"Took {taken_out:,} problems out of the training set, since they are held out. {len(kept):,} are left.")
    return Sets(training._replace(problems=kept), held_out, taken_out)


def check_prepared(out: Path, say: Say = print) -> None:
    """Load a run folder's tokenizer, model configuration and problems, and call its reward, as the trainer will."""
    recipe = runfolder.RunFolder(out).recipe
    tokenizer, stops = checked_tokenizer(recipe)
    say(f"tokenizer and model configuration: {type(tokenizer).__name__}, {len(tokenizer):,} tokens")
    problems = runfolder.read_rows(out / runfolder.PROBLEMS)
    say(f"problems: {len(problems):,}")
    try_code(recipe, chat_for(recipe, tokenizer, stops), problems)
    say(f"reward: {', '.join([*recipe.rewards, *recipe.tools, *filter(None, [recipe.environment])])}")


def read_problems(recipe: Recipe, say: Say) -> list[Problem]:
    """All of `dataset`, with no model to check it against."""
    if _are_a_runs_own(recipe):
        return stored_problems(recipe)
    built_in = [name for name in recipe.rewards if name not in recipe.own_code]
    return load_problems(
        recipe.dataset_source,
        recipe.split,
        subset=recipe.subset,
        prompt_column=recipe.prompt_column,
        answer_column=recipe.answer_column,
        prompt_suffix=recipe.prompt_suffix,
        system_prompt=recipe.system_prompt,
        own_reward=built_in != recipe.rewards or bool(recipe.environment),
        also_boxed=bool(built_in),
        ask_for_box=built_in != ["brief"],
        empty_prompts=bool(recipe.environment),
        say=say,
    )


@whole_imports()
def check_trl_settings(recipe: Recipe) -> None:
    if recipe.trl:
        from ..train.config import check_trl_table  # it imports torch

        check_trl_table(recipe)


def chat_for(recipe: Recipe, tokenizer: Any, stops: tuple[int, ...]) -> Chat:
    from ..train.parsing import chat_of  # TRL takes a second to import

    return chat_of(recipe, tokenizer, stops)


def _are_a_runs_own(recipe: Recipe) -> bool:
    return "dataset" in recipe.copies.files


@contextlib.contextmanager
def _refusing_only_new_problems(recipe: Recipe, say: Say) -> Iterator[None]:
    """A run's own problems cannot be edited, and the run must still be scored."""
    try:
        yield
    except InputError as error:
        if not _are_a_runs_own(recipe):
            raise
        say(f"Warning: {error}")


def _check_for_the_boxed_reward(
    recipe: Recipe,
    problems: list[Problem],
    tokenizer: Any,
    say: Say,
) -> None:
    first_prompt = tokenizer.decode(prompt_ids(tokenizer, problems[0], **recipe.template_options))
    if "box" not in first_prompt.lower() and not recipe.environment and recipe.model != "toy-tools":
        say("Warning: the reward wants the answer in \\boxed{}, and no prompt asks for that. See prompt_suffix.")
    for doubt in check_gold_answers(problem["answer"] for problem in problems):
        say(f"Warning: {doubt}")
