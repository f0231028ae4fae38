"""`lorasync try`: real replies and their rewards, before training or after.

It makes no run folder.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from .. import runfolder
from ..errors import InputError, printable
from ..recipe import Recipe, changed
from ..task import scores
from ..task.chat import BROKEN_OFF
from ..task.data import ASK_FOR_BOX, Problem
from ..task.lengths import Say
from ..task.replies import as_text
from ..task.scores import Try
from .init_adapter import adapter_files
from .scoring import device_for, playing, try_in_this_process
from .task import load_task, read_problems

CHARACTERS_SHOWN = 400
REPLY_TOKENS_AT_ONCE = 4096  # more would be faster, but nothing is shown until a batch is done
TOO_MANY = 0.25  # of the replies, cut off or broken off
TOO_FEW = 0.5  # of the groups, with a signal


def try_recipe(
    recipe: Recipe,
    adapter: str | Path | None = None,
    prompt: str | None = None,
    *,
    problems: int = 8,
    say: Say = print,
) -> dict[str, Any]:
    """Sample a group for each of a few problems, in this process, and say what to change. Returns the figures.

    `adapter` is an adapter's folder or a run's, and is tried on held-out problems if there are any.
    With `prompt`, the model only answers that, with the recipe's system prompt and tools.
    """
    if problems < 1 or (prompt is not None and not prompt.strip()):
        raise InputError("Trying needs at least one problem, or a prompt that is not empty.")
    if recipe.backend == "jobs":  # what a Job may lack is no concern here
        recipe = changed(recipe, {"backend": "local"})
    device_for(recipe)  # refuses a missing one at once
    weights = _weights(recipe, adapter)
    if prompt is not None:
        return _answer(recipe, weights, prompt, say)

    held_out = bool(adapter and recipe.eval_dataset)
    if held_out:
        as_in_training = recipe.model_dump(include={"temperature", "group_size"})
        recipe = recipe.held_out.model_copy(update=as_in_training)
    checked = load_task(recipe, say)
    stride = max(1, len(checked.problems) // problems)
    chosen = checked.problems[::stride][:problems]
    kind = "held-out problems" if held_out else "problems"
    say(f"Sampling {recipe.group_size} replies to each of {len(chosen)} {kind}.")
    numbers = itertools.count(1)

    def show(problem: Problem, group: list[Try]) -> None:
        say(printable("\n".join(_examples(f"{next(numbers)}/{len(chosen)}", problem, group))))

    checked = checked._replace(problems=chosen)
    size = recipe.group_size
    at_once = size * max(1, REPLY_TOKENS_AT_ONCE // (size * recipe.max_tokens))
    model = recipe.model_source
    groups = try_in_this_process(recipe, checked, model, weights, size, batch_size=at_once, on_group=show)
    distinct_rewards = [{one.reward for one in group} - {None} for group in groups]
    signal = fmean(len(rewards) > 1 for rewards in distinct_rewards)
    figures = scores.summarise(groups) | {"signal": signal}
    advice = list(_advice(recipe, figures, groups))
    say("\n".join(["", *_summary(figures), "", *(advice or ["Nothing here needs changing."])]))
    return figures | {"advice": advice}


def _answer(recipe: Recipe, weights: Path | None, prompt: str, say: Say) -> dict[str, Any]:
    """With no answer to hold it against, the reply is not graded."""
    problem = _as_a_problem(recipe, prompt)
    with playing(recipe, [problem], recipe.model_source, weights, 1) as (_, played):
        ((_, (talk,)),) = played
    reply = as_text(talk.completion)
    say(printable(reply) + _ending(talk.ending))
    return {"reply": reply, "finish_reason": talk.ending}


def _weights(recipe: Recipe, adapter: str | Path | None) -> Path | None:
    """A run that has not finished is tried at its last checkpoint."""
    if adapter and not Path(adapter, runfolder.FINAL).exists():
        adapter = runfolder.last_checkpoint(Path(adapter)) or adapter
    try:
        files = adapter_files(changed(recipe, {"init_adapter": str(adapter)}) if adapter else recipe)
    except InputError as error:
        if not adapter:
            raise
        raise InputError(str(error).replace("init_adapter=", "The adapter ")) from None
    return next((file.parent for file in files.values()), None)


def _as_a_problem(recipe: Recipe, text: str) -> Problem:
    """The text as training would have put it.

    An environment gets the first problem's other columns.
    """
    first = read_problems(recipe, lambda _: None)[0]
    system = [message for message in first["prompt"] if message["role"] == "system"]
    asks_for_a_box = first["prompt"][-1]["content"].endswith(ASK_FOR_BOX)
    suffix = ASK_FOR_BOX if asks_for_a_box else recipe.prompt_suffix
    return first | {"prompt": [*system, {"role": "user", "content": text.strip() + suffix}]}


def _examples(number: str, problem: Problem, group: Sequence[Try]) -> Iterator[str]:
    yield f"\n{number}  {_shortened(as_text(problem['prompt'][-1:]))}"
    if "answer" in problem:
        yield f"     answer: {_shortened(str(problem['answer']))}"
    ranked = sorted(group, key=lambda one: one.reward or 0)
    best, worst = ranked[-1], ranked[0]
    for one in [best] if best.completion == worst.completion else [best, worst]:
        parts = ", ".join(f"{name} {_number(value)}" for name, value in (one.rewards or {}).items())
        score = f"{_number(one.reward)} ({parts})" if parts else _number(one.reward)
        yield f"     {score}  {_shortened(one.completion)}{_ending(one.finish_reason)}"


def _shortened(text: str) -> str:
    """On one line, with both ends: the answer is usually at the last."""
    half = CHARACTERS_SHOWN // 2
    if len(text) > CHARACTERS_SHOWN:
        text = f"{text[:half]} [...] {text[-half:]}"
    return text.replace("\n", "\\n")


def _number(value: float | None) -> str:
    return "None" if value is None else f"{value:.2f}"


def _ending(reason: str) -> str:
    stories = BROKEN_OFF | {"length": "cut off at max_tokens"}
    return f"  [{stories[reason]}]" if reason in stories else ""


def _summary(figures: dict[str, Any]) -> Iterator[str]:
    yield f"Mean reward: {figures['reward']:.2f}, and {figures['pass@1']:.0%} of the replies count as solved."
    for key, mean in figures.items():
        if key.startswith("rewards/"):
            yield f"  {key.removeprefix('rewards/')}: {mean:.2f}"
    if figures["unscored"]:
        yield f"Unscored: {figures['unscored']:.0%} of the replies got None. The mean and training leave them out."
    yield f"Cut off: {figures['cut_off']:.0%} of the replies, which have {figures['length']:.0f} tokens on average."
    yield f"Groups with a signal: {figures['signal']:.0%}. Only a group whose rewards differ teaches anything."


def _advice(recipe: Recipe, figures: dict[str, Any], groups: Sequence[Sequence[Try]]) -> Iterator[str]:
    if not scores.is_reliable(figures):
        yield "Most replies were not scored, so these figures say little. Find out why the reward gives None."
    if figures["cut_off"] > TOO_MANY:
        yield f"Raise max_tokens from {recipe.max_tokens}, and context with it, unless short replies are the aim."
    if figures["broken_off"] > TOO_MANY:
        yield f"{figures['broken_off']:.0%} of the rollouts broke off. The examples above say why."
    if figures["signal"] < TOO_FEW and figures["pass@1"] > 0.5:
        yield "Most groups are solved alike, so little is left to learn. `lorasync filter` keeps the harder problems."
    elif figures["signal"] == figures["pass@1"] == 0:  # `filter` would keep nothing
        yield (
            "All groups fail alike, so nothing would be learned. Give partial credit, or show the form of a good reply "
            "in system_prompt. Or give it a warm start: train an adapter on a few examples, and set init_adapter."
        )
    elif figures["signal"] < TOO_FEW:
        yield (
            "Most groups fail alike, so little would be learned. Give partial credit, show the form of a good reply in "
            "system_prompt, keep the easier problems with `lorasync filter`, or take a larger model."
        )
    each = [one.rewards or {"The reward": one.reward} for group in groups for one in group]
    for name, first in each[0].items():
        if all(rewards.get(name) == first for rewards in each):
            yield (
                f"{name} gave every reply {_number(first)}. Does it read them as you meant? A completion is a list of "
                "messages, without the model's thinking. The argument completion_texts has the replies as written."
            )
