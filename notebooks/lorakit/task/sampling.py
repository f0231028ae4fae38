"""Plays and grades a task's rollouts with a model in this process, through `generate`."""

import asyncio
import itertools
import queue
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from ..torch_quirks import release_spare_memory
from ..trl_fields import for_generate
from .calls import start
from .chat import Conversation, Turn
from .lengths import Problem
from .replies import until_stop
from .task import Task

_GenerateAll = Callable[[list[list[int]]], list[list[int]]]


def play_groups(
    task: Task,
    policy: Any,
    problems: Sequence[Problem],
    *,
    samples: int,
    max_tokens: int,
    temperature: float,
    seed: int,
    batch_size: int,
    sampling: Mapping[str, Any] | None = None,
) -> Iterator[tuple[Problem, list[Conversation]]]:
    """Each problem with its rollouts, as soon as they are played. A temperature of 0 is greedy.

    `sampling` is what a recipe's `[trl]` table changes about sampling.
    """
    torch.manual_seed(seed)
    tokenizer, stops = task.chat.tokenizer, task.chat.stops
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = for_generate(temperature, sampling or {})
    settings |= {"max_new_tokens": max_tokens, "eos_token_id": list(stops), "pad_token_id": stops[0]}

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        rows = policy.generate(**batch.to(policy.device), **settings)
        release_spare_memory(policy.device.type)
        replies = rows[:, batch["input_ids"].shape[1] :].tolist()
        return [until_stop(reply, stops) for reply in replies]

    repeated = [problem for problem in problems for _ in range(samples)]
    batches = (repeated[first : first + batch_size] for first in range(0, len(repeated), batch_size))
    played = (talk for batch in batches for talk in _play_together(task, batch, generate))
    for problem in problems:
        yield problem, list(itertools.islice(played, samples))


def _play_together(task: Task, problems: list[Problem], generate: _GenerateAll) -> list[Conversation]:
    """The rollouts are played in the background.

    This thread, which Ctrl-C can reach, generates for all at once.
    """
    news: queue.SimpleQueue[tuple[int, list[int], Future[Turn]] | None] = queue.SimpleQueue()

    def ask(number: int, prompt: list[int]) -> Awaitable[Turn]:
        reply: Future[Turn] = Future()
        news.put((number, prompt, reply))
        return asyncio.wrap_future(reply)

    plays = [start(task.play(problem, partial(ask, number))) for number, problem in enumerate(problems)]
    for play in plays:
        play.add_done_callback(lambda _: news.put(None))
    unfinished = len(plays)
    while unfinished:
        heard = [news.get() for _ in range(unfinished)]  # each asks again, or ends
        requests = sorted(filter(None, heard))
        unfinished = len(requests)
        replies = generate([prompt for _, prompt, _ in requests]) if requests else []
        for (_, prompt, reply), ids in zip(requests, replies, strict=True):
            reply.set_result(Turn(prompt, ids))
    return [play.result() for play in plays]
