"""Scores a model or an adapter with no server. `try`, `filter` and `eval` are built on this."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from ..devices import find_card, require_card
from ..imports import whole_imports
from ..recipe import Recipe
from ..task.calls import start
from ..task.chat import Conversation
from ..task.lengths import Problem, Say
from ..task.replies import load_tokenizer
from ..task.scores import Try
from ..task.task import Task
from .reward_check import with_copied_code
from .task import CheckedProblems, chat_for

TOKENS_AT_ONCE = 65_536

OnGroup = Callable[[Problem, list[Try]], object]


@whole_imports()
def try_in_this_process(
    recipe: Recipe,
    task: CheckedProblems,
    model: str,
    adapter: Path | None,
    samples: int,
    *,
    batch_size: int = 0,
    on_group: OnGroup | None = None,
) -> list[list[Try]]:
    """Each problem's tries, played and graded as in training. Only the model runs in this process.

    `on_group` hears of each problem as soon as it is graded.
    """
    groups = []
    with playing(recipe, task.problems, model, adapter, samples, batch_size) as (running, played):
        for problem, talks in played:
            groups.append(start(running.grade(problem, talks)).result())
            if on_group:
                on_group(problem, groups[-1])
    return groups


@contextlib.contextmanager
def playing(
    recipe: Recipe,
    problems: Sequence[Problem],
    model: str,
    adapter: Path | None,
    samples: int,
    batch_size: int = 0,
) -> Iterator[tuple[Task, Iterator[tuple[Problem, list[Conversation]]]]]:
    """The recipe's task, and each problem with its rollouts."""
    from ..task.sampling import play_groups  # these import torch
    from .samplers import sampler

    here = recipe.model_copy(update={"device": device_for(recipe)})
    tokenizer, stops = load_tokenizer(model, recipe.model_revision)
    chat = chat_for(recipe, tokenizer, stops)
    batch_size = batch_size or max(1, TOKENS_AT_ONCE // recipe.context)
    with (
        with_copied_code(recipe) as (copied, _),
        Task(copied, chat) as task,
        sampler(here, model, adapter, stops) as generate,
    ):
        yield task, play_groups(task, generate, problems, samples, batch_size)


def device_for(recipe: Recipe) -> str:
    """A recipe for vLLM, as every one for Jobs is, may still be tried on a laptop's CPU."""
    if recipe.engine == "vllm" and not find_card(recipe.device):
        return "cpu"
    require_card(recipe.device)
    return recipe.device


def progress(count: int, say: Say) -> OnGroup:
    """Says now and then how many of the problems are done."""
    line = "Tried {n:,} of {total:,} problems."
    bar = tqdm(total=count, bar_format=line, mininterval=30, miniters=1, file=io.StringIO())

    def on_group(problem: Problem, group: list[Try]) -> None:
        if bar.update():  # true when a line is due
            say(str(bar))

    return on_group
