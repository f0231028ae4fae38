"""A recipe's task: its problems, tokenizer and reward, each checked before anything starts."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import runfolder
from ..errors import InputError
from ..imports import whole_imports
from ..recipe import Recipe, suggestion
from ..task.chat import Chat
from ..task.data import Problem, load_problems, prompt_ids, save_problems, that_fit
from ..task.layers import adaptable_layers
from ..task.replies import load_tokenizer, stop_tokens
from ..task.reward import doubtful_answers
from ..task.scores import Try
from ..task.tools import Toolbox
from ..task.user_reward import reward_of
from .init_adapter import adapter_files
from .reward_check import RewardTrial

Say = Callable[[str], object]


class Task(NamedTuple):
    """The problems that fit the context, how many did not, and the reward."""

    problems: list[Problem]
    too_long: int
    reward: Callable[..., Any]


@whole_imports()
def load_task(recipe: Recipe, say: Say = print) -> Task:
    problems = _read(recipe, say)
    tokenizer, stops = _tokenizer(recipe)
    if recipe.target_modules != ["all-linear"]:
        _check_target_modules(recipe)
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
    if "boxed" in recipe.rewards:
        _check_answers(kept, tokenizer, say, recipe)
    say(f"{len(kept):,} problems; {len(problems) - len(kept):,} left out as too long for the context.")
    return Task(kept, len(problems) - len(kept), reward_of(recipe, stops))


@whole_imports()
def check_trl_settings(recipe: Recipe) -> None:
    if recipe.trl:
        from ..train.config import check_trl_table  # it imports torch

        check_trl_table(recipe)


@whole_imports()
def try_in_this_process(recipe: Recipe, task: Task, model: str, adapter: Path | None, samples: int) -> list[list[Try]]:
    """Each problem's tries, with the template, sampling and tools that training has."""
    import torch

    from ..task.evaluate import load_policy, sample_tries

    policy, tokenizer = load_policy(model, adapter)
    device = recipe.device if torch.cuda.is_available() else "cpu"  # a recipe for Jobs may be tried on a laptop
    return sample_tries(
        policy.to(device),
        tokenizer,
        task.problems,
        samples=samples,
        batch_size=max(1, 65_536 // recipe.context),
        reward=task.reward,
        chat=_chat(recipe, tokenizer, stop_tokens(tokenizer, policy.generation_config)),
        toolbox=Toolbox(recipe),
        sampling=recipe.sampling,
        **recipe.model_dump(include={"max_tokens", "temperature", "seed"}),
    )


def load_held_out(recipe: Recipe, training: list[Problem], say: Say = print) -> tuple[Task, int]:
    """The task of `eval_dataset`, and how many of its problems are among those for training too."""
    try:
        task = load_task(recipe.held_out, lambda text: say(f"Held out: {text}"))
    except InputError as error:
        raise InputError(f"eval_dataset: {error}") from error
    trained_on = set(map(_question, training))
    shared = [question for question in map(_question, task.problems) if question in trained_on]
    if shared:
        say(
            f"Warning: {len(shared):,} of the {len(task.problems):,} held-out problems are in the training set too, "
            f"so the score will flatter the adapter. One is {shared[0][:80]!r}."
        )
    return task, len(shared)


def check_prepared(out: Path, say: Say = print) -> None:
    """Load a run folder's tokenizer, model configuration and problems, and call its reward, as the trainer will."""
    recipe = Recipe(**runfolder.read_run(out)["recipe"])
    tokenizer, stops = _tokenizer(recipe.model_copy(update={"model": recipe.model_in(out)}))
    say(f"tokenizer and model configuration: {type(tokenizer).__name__}, {len(tokenizer):,} tokens")
    problems = runfolder.read_rows(out / runfolder.PROBLEMS)
    say(f"problems: {len(problems):,}")
    RewardTrial(recipe, problems, tokenizer, stops, say).as_in_training(out.resolve())
    say(f"reward: {', '.join([*recipe.rewards, *recipe.tools, *filter(None, [recipe.environment])])}")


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
    start = next((file.parent for file in adapter_files(recipe).values()), None)
    groups = try_in_this_process(recipe, task, recipe.model_source, start, samples)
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


def _read(recipe: Recipe, say: Say) -> list[Problem]:
    columns = recipe.model_dump(include={"subset", "prompt_column", "answer_column", "prompt_suffix", "system_prompt"})
    own_reward = recipe.rewards != ["boxed"] or bool(recipe.environment)
    columns |= {"own_reward": own_reward, "also_boxed": "boxed" in recipe.rewards}
    return load_problems(recipe.dataset_source, recipe.split, say=say, **columns)


def _chat(recipe: Recipe, tokenizer: Any, stops: tuple[int, ...]) -> Chat:
    from ..train.parsing import chat_of  # TRL takes a second to import

    return chat_of(recipe, tokenizer, stops)


def _tokenizer(recipe: Recipe) -> tuple[Any, tuple[int, ...]]:
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file

    try:
        config = AutoConfig.from_pretrained(recipe.model_source)
        tokenizer, stops = load_tokenizer(recipe.model_source)
    except (OSError, ValueError) as error:
        with contextlib.suppress(OSError):
            if find_adapter_config_file(recipe.model) or Path(recipe.model, runfolder.FINAL).is_dir():
                raise InputError(
                    f"model={recipe.model} is an adapter. Give it as init_adapter, with its base model as model."
                ) from None
        raise InputError(f"model={recipe.model} is neither a model folder nor a Hub model in reach: {error}") from error
    if not tokenizer.chat_template:
        raise InputError(f"model={recipe.model} has no chat template, which TRL's rollout worker needs.")
    if recipe.context > (limit := getattr(config.get_text_config(), "max_position_embeddings", recipe.context)):
        raise InputError(f"context={recipe.context} is more than the {limit} positions of {recipe.model}.")
    if recipe.fast_step:
        from ..train.fast_step import MODEL_TYPES

        if config.model_type not in MODEL_TYPES:
            raise InputError(f"fast_step knows {', '.join(MODEL_TYPES)}, and {recipe.model} is a {config.model_type}.")
    return tokenizer, stops


def _check_target_modules(recipe: Recipe) -> None:
    """PEFT is content if any one of the names matches."""
    layers = adaptable_layers(recipe.model_source)
    kinds = sorted({layer.rpartition(".")[2] for layer in layers})
    for name in recipe.target_modules:
        if not any(f".{layer}".endswith(f".{name}") for layer in layers):
            raise InputError(
                f"target_modules: {recipe.model} has no linear layer {name!r}.{suggestion(name, kinds)} "
                f"It has {', '.join(kinds)}."
            )


def _check_answers(problems: list[Problem], tokenizer: Any, say: Say, recipe: Recipe) -> None:
    first_prompt = tokenizer.decode(prompt_ids(tokenizer, problems[0], **recipe.template_options))
    if "box" not in first_prompt.lower() and not recipe.environment and recipe.model != "toy-tools":
        say("Warning: the reward wants the answer in \\boxed{}, and no prompt asks for that. See prompt_suffix.")
    for doubt in doubtful_answers(problem["answer"] for problem in problems):
        say(f"Warning: {doubt}")


def _question(problem: Problem) -> str:
    """What makes two problems the same, whatever their spacing, letter case or system prompt."""
    said = [str(message["content"]) for message in problem["prompt"] if message["role"] != "system"]
    return " ".join(" ".join(said).casefold().split())
