"""Generating on a run's replicas: the request that training and evaluation share, and one whole evaluation."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp

from ..errors import RunError
from ..recipe import Recipe
from ..trl_fields import SAMPLING
from .chat import Conversation, Turn
from .lengths import Problem
from .scores import Try
from .task import Generate, Task

REQUEST_TIMEOUT_S = 600  # as TRL's, and longer than the proxy takes to give up on a load
WAITS_S = (0.5, 1, 2, 4, 8, 16, 16, 16)  # between the tries of an evaluation's request


async def complete(
    session: aiohttp.ClientSession,
    server: str,
    recipe: Recipe,
    model: str,
    prompt: list[int],
    stops: Sequence[int],
) -> Turn:
    """One try. Every setting is sent, or a replica could take the model's own default for it."""
    body = {
        "model": model,
        "prompt": prompt,
        "return_token_ids": True,
        "logprobs": 0,
        "max_tokens": recipe.max_tokens,
        "stop_token_ids": list(stops),
        "temperature": recipe.temperature,
        **SAMPLING,
        **recipe.sampling,
    }
    body["min_p"] = body["min_p"] or 0.0
    response = await _post(session, f"{server}/v1/completions", body, recipe.trl.get("request_timeout"))
    (choice,) = (await response.json())["choices"]
    replica = response.headers.get("X-Lorasync-Replica")
    version = response.headers.get("X-Lorasync-Served-Model", model).rpartition("-v")[2]
    return Turn(
        prompt_ids=prompt,
        ids=choice["token_ids"],
        logprobs=choice["logprobs"]["token_logprobs"],
        replica=int(replica) if replica else None,
        version=int(version) if version.isdigit() else 0,
    )


async def try_on_replicas(
    task: Task, recipe: Recipe, problems: Sequence[Problem], server: str, adapter: Path, at_once: int
) -> list[list[Try]]:
    """Each problem's tries with this adapter, which is loaded for the purpose.

    `recipe` is the held-out one, and `at_once` is how many rollouts may be in flight.
    """
    # Never a name like TRL's: a retired one of those gets newer weights.
    name = f"lorasync-eval-{secrets.token_hex(4)}-once"
    connector, headers = aiohttp.TCPConnector(limit=0), {"X-Lorasync-Purpose": "eval"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        try:
            load = {"lora_name": name, "lora_path": str(adapter)}
            await _post(session, f"{server}/v1/load_lora_adapter", load)
            one_try = functools.partial(complete, session, server, recipe, name, stops=task.chat.stops)
            groups = await _play_all(task, recipe, problems, functools.partial(_patiently, one_try), at_once)
        finally:
            with contextlib.suppress(RunError, aiohttp.ClientError, OSError):
                await _post(session, f"{server}/v1/unload_lora_adapter", {"lora_name": name})
    return [await task.grade(problem, talks) for problem, talks in zip(problems, groups, strict=True)]


async def _play_all(
    task: Task, recipe: Recipe, problems: Sequence[Problem], generate: Generate, at_once: int
) -> list[list[Conversation]]:
    lanes = asyncio.Semaphore(at_once)

    async def play(problem: Problem) -> Conversation:
        async with lanes:
            return await task.play(problem, generate)

    groups = (asyncio.gather(*map(play, [problem] * recipe.group_size)) for problem in problems)
    return await asyncio.gather(*groups)


async def _patiently(one_try: Generate, prompt: list[int]) -> Turn:
    for wait_s in WAITS_S:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            return await one_try(prompt)
        await asyncio.sleep(wait_s)
    return await one_try(prompt)


async def _post(
    session: aiohttp.ClientSession,
    url: str,
    body: Any,
    timeout_s: Any = None,
) -> aiohttp.ClientResponse:
    """Raises RunError if the request itself is refused, and aiohttp's errors for trouble that may pass."""
    limit = aiohttp.ClientTimeout(total=timeout_s or REQUEST_TIMEOUT_S)
    async with session.post(url, json=body, timeout=limit) as response:
        text = await response.text()
    if response.status == 200:
        return response
    kind = RunError if response.status < 500 else aiohttp.ClientError
    raise kind(f"POST {response.url.path}: {response.status} {text[:400]}")
