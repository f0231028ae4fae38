"""A recipe's task: its problems, tokenizer and reward, each checked before anything starts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import runfolder
from ..errors import InputError
from ..imports import whole_imports
from ..recipe import Recipe
from ..task.chat import Chat
from ..task.data import Problem, load_problems, prompt_ids, that_fit
from ..task.lengths import Say
from ..task.reward import doubtful_answers
from ..task.stored_problems import stored_problems
from ..task.user_reward import reward_of
from .model_check import checked_tokenizer
from .reward_check import RewardTrial


class Task(NamedTuple):
    """The problems that fit the context, how many did not, and the reward."""

    problems: list[Problem]
    too_long: int
    reward: Callable[..., Any]


@whole_imports()
def load_task(recipe: Recipe, say: Say = print) -> Task:
    problems = _read(recipe, say)
    tokenizer, stops = checked_tokenizer(recipe)
    check_trl_settings(recipe)
    if recipe.has_tools:
        _chat(recipe, tokenizer, stops)

    def fitting(problems: list[Problem], tools: list[Any] | None = None) -> list[Problem]:
        options = {"tools": tools or None, **recipe.template_options}
        return that_fit(problems, tokenizer, recipe.context, recipe.max_tokens, say=say, **options)

    kept = fitting(problems)
    if recipe.own_code or recipe.tools:
        found = RewardTrial(recipe, kept, tokenizer, stops, say).of_own_files()
        if recipe.has_tools:
            kept = fitting(kept, found["tools"])
            fitting([{"prompt": prompt} for prompt in found["prompts"]], found["tools"])
    if recipe.sampling:
        effect = "replicas report other probabilities than the trainer computes. That biases `ratio` and `kl`"
        say(f"Warning: with trl.{', trl.'.join(recipe.sampling)}, {effect}, and the update a little.")
    if "boxed" in recipe.rewards:
        _check_answers(kept, tokenizer, say, recipe)
    say(f"{len(kept):,} problems; {len(problems) - len(kept):,} left out as too long for the context.")
    return Task(kept, len(problems) - len(kept), reward_of(recipe, stops))


@whole_imports()
def check_trl_settings(recipe: Recipe) -> None:
    if recipe.trl:
        from ..train.config import check_trl_table  # it imports torch

        check_trl_table(recipe)


def load_held_out(recipe: Recipe, training: list[Problem], say: Say = print) -> tuple[Task, int]:
    """The task of `eval_dataset`, and how many of its problems are among those for training too."""
    try:
        task = load_task(recipe.held_out, lambda text: say(f"Held out: {text}"))
    except InputError as error:
        raise InputError(f"eval_dataset: {error}") from error
    trained_on = {_question(problem, bool(recipe.environment)) for problem in training}
    questions = (_question(problem, bool(recipe.environment)) for problem in task.problems)
    shared = [question for question in questions if question in trained_on]
    if shared:
        cause = f"{len(shared):,} of the {len(task.problems):,} held-out problems are in the training set too"
        say(f"Warning: {cause}, so the score will flatter the adapter. One is {shared[0][:80]!r}.")
    return task, len(shared)


def check_prepared(out: Path, say: Say = print) -> None:
    """Load a run folder's tokenizer, model configuration and problems, and call its reward, as the trainer will."""
    recipe = runfolder.RunFolder(out).recipe
    tokenizer, stops = checked_tokenizer(recipe)
    say(f"tokenizer and model configuration: {type(tokenizer).__name__}, {len(tokenizer):,} tokens")
    problems = runfolder.read_rows(out / runfolder.PROBLEMS)
    say(f"problems: {len(problems):,}")
    RewardTrial(recipe, problems, tokenizer, stops, say).as_in_training(
        out.resolve(), runfolder.RunFolder(out).about["code"]
    )
    say(f"reward: {', '.join([*recipe.rewards, *recipe.tools, *filter(None, [recipe.environment])])}")


def _read(recipe: Recipe, say: Say) -> list[Problem]:
    if "dataset" in recipe.copies.files:
        return stored_problems(recipe)
    columns = recipe.model_dump(include={"subset", "prompt_column", "answer_column", "prompt_suffix", "system_prompt"})
    built_in = [name for name in recipe.rewards if name not in recipe.own_code]
    own_reward = built_in != recipe.rewards or bool(recipe.environment)
    columns |= {"own_reward": own_reward, "also_boxed": bool(built_in), "ask_for_box": built_in != ["brief"]}
    return load_problems(recipe.dataset_source, recipe.split, say=say, **columns)


def _chat(recipe: Recipe, tokenizer: Any, stops: tuple[int, ...]) -> Chat:
    from ..train.parsing import chat_of  # TRL takes a second to import

    return chat_of(recipe, tokenizer, stops)


def _check_answers(problems: list[Problem], tokenizer: Any, say: Say, recipe: Recipe) -> None:
    first_prompt = tokenizer.decode(prompt_ids(tokenizer, problems[0], **recipe.template_options))
    if "box" not in first_prompt.lower() and not recipe.environment and recipe.model != "toy-tools":
        say("Warning: the reward wants the answer in \\boxed{}, and no prompt asks for that. See prompt_suffix.")
    for doubt in doubtful_answers(problem["answer"] for problem in problems):
        say(f"Warning: {doubt}")


def _question(problem: Problem, has_environment: bool) -> str:
    """What makes two problems the same, whatever their spacing, letter case or system prompt."""
    said = [str(message["content"]) for message in problem["prompt"] if message["role"] != "system"]
    if has_environment:  # its `reset` makes the task from the other columns
        said += [f"{name}={problem[name]}" for name in sorted(problem) if name not in ("prompt", "pass_rate")]
    return " ".join(" ".join(said).casefold().split())
