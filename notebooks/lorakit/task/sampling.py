"""Plays and grades a task's rollouts with a model in this process."""

import asyncio
import itertools
import queue
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..torch_quirks import release_spare_memory
from ..trl_fields import for_generate
from .calls import start
from .chat import Conversation, Turn
from .lengths import Problem
from .replies import until_stop
from .task import Task

GenerateAll = Callable[[list[list[int]]], list[list[int]]]  # a reply to each prompt, with its stop token


def through_generate(
    policy: Any, stops: Sequence[int], *, max_tokens: int, temperature: float, seed: int, sampling: Mapping[str, Any]
) -> GenerateAll:
    """Samples with transformers' own `generate`. A temperature of 0 is greedy.

    `sampling` is what a recipe's `[trl]` table changes about sampling.
    """
    torch.manual_seed(seed)
    settings = for_generate(temperature, sampling)
    settings |= {"max_new_tokens": max_tokens, "eos_token_id": list(stops), "pad_token_id": stops[0]}

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        rows = [torch.tensor(prompt) for prompt in prompts]
        padded = pad_sequence(rows, batch_first=True, padding_value=stops[0], padding_side="left")
        is_real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        batch = {"input_ids": padded.to(policy.device), "attention_mask": is_real.to(policy.device)}
        whole = policy.generate(**batch, **settings)
        release_spare_memory(policy.device.type)
        replies = whole[:, padded.shape[1] :].tolist()
        return [until_stop(reply, stops) for reply in replies]

    return generate


def play_groups(
    task: Task, generate: GenerateAll, problems: Sequence[Problem], samples: int, batch_size: int
) -> Iterator[tuple[Problem, list[Conversation]]]:
    """Each problem with its rollouts, as soon as they are played."""
    repeated = [problem for problem in problems for _ in range(samples)]
    batches = (repeated[first : first + batch_size] for first in range(0, len(repeated), batch_size))
    played = (talk for batch in batches for talk in _play_together(task, batch, generate))
    for problem in problems:
        yield problem, list(itertools.islice(played, samples))


def _play_together(task: Task, problems: list[Problem], generate: GenerateAll) -> list[Conversation]:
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
