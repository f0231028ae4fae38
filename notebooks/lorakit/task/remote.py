"""Generating on a run's replicas: the request that training and evaluation share, and one whole evaluation."""

import asyncio
import contextlib
import functools
import pickle
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp

from .. import events, runfolder
from ..errors import RunError
from ..imports import uncollected
from ..recipe import Recipe
from ..trl_fields import SAMPLING
from .calls import _give_process_to_users_code
from .chat import Chat, Conversation, Turn
from .lengths import Problem
from .replies import load_tokenizer
from .scores import Try, _grade_in_time
from .tools import Toolbox
from .user_reward import reward_of

REQUEST_TIMEOUT_S = 600  # as TRL's, and longer than the proxy takes to give up on a load
WAITS_S = (0.5, 1, 2, 4, 8, 16, 16, 16)  # between the tries of an evaluation's request


async def _complete(session: aiohttp.ClientSession, server: str, recipe: Recipe, model: str, prompt: list[int]) -> Turn:
    """One try. Every setting is sent, or a replica could take the model's own default for it."""
    body = {"model": model, "prompt": prompt, "return_token_ids": True, "logprobs": 0}
    body |= {"max_tokens": recipe.max_tokens, "temperature": recipe.temperature, **SAMPLING, **recipe.sampling}
    body["min_p"] = body["min_p"] or 0.0
    response = await _post(session, f"{server}/v1/completions", body, recipe.trl.get("request_timeout"))
    (choice,) = (await response.json())["choices"]
    replica = response.headers.get("X-Lorasync-Replica")
    number = response.headers.get("X-Lorasync-Served-Model", model).rpartition("-v")[2]
    ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    return Turn(prompt, ids, logprobs, int(replica) if replica else None, int(number) if number.isdigit() else 0)


async def _post(session: aiohttp.ClientSession, url: str, body: Any, timeout_s: Any = None) -> aiohttp.ClientResponse:
    """Raises RunError if the request itself is refused, and aiohttp's errors for trouble that may pass."""
    limit = aiohttp.ClientTimeout(total=timeout_s or REQUEST_TIMEOUT_S)
    async with session.post(url, json=body, timeout=limit) as response:
        text = await response.text()
    if response.status == 200:
        return response
    kind = RunError if response.status < 500 else aiohttp.ClientError
    raise kind(f"POST {response.url.path}: {response.status} {text[:400]}")


class _HeldOut:
    """What the evaluator's process keeps from one evaluation to the next."""

    def __init__(self, out: Path, pickled_chat: bytes | None) -> None:
        events.send_to_launcher()
        _give_process_to_users_code()
        recipe = runfolder.RunFolder(out).recipe
        with uncollected():
            chat = pickle.loads(pickled_chat) if pickled_chat else None
            self.chat = chat or Chat.of(recipe, *load_tokenizer(recipe.model_source, recipe.model_revision))
        self.recipe = recipe.held_out
        self.problems = runfolder.read_rows(out / runfolder.EVAL_PROBLEMS)
        self.reward = reward_of(recipe, self.chat.stops)
        self.toolbox = Toolbox(recipe)


_held_out = functools.cache(_HeldOut)


def try_on_replicas(out: Path, server: str, adapter: Path, pickled_chat: bytes | None = None) -> list[list[Try]]:
    """Each held-out problem's tries. Call it in a process of its own."""
    return asyncio.run(_evaluate(_held_out(out, pickled_chat), server, adapter))


async def _evaluate(task: _HeldOut, server: str, adapter: Path) -> list[list[Try]]:
    # Never a name like TRL's: a retired one of those gets newer weights.
    adapter_name = {"lora_name": f"lorasync-eval-{secrets.token_hex(4)}-once"}
    connector, headers = aiohttp.TCPConnector(limit=0), {"X-Lorasync-Purpose": "eval"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        try:
            await _post(session, f"{server}/v1/load_lora_adapter", adapter_name | {"lora_path": str(adapter)})
            one_try = functools.partial(_complete, session, server, task.recipe, adapter_name["lora_name"])
            groups = await _play_all(task, functools.partial(_patiently, one_try))
        finally:
            with contextlib.suppress(RunError, aiohttp.ClientError, OSError):
                await _post(session, f"{server}/v1/unload_lora_adapter", adapter_name)
    pairs = zip(task.problems, groups, strict=True)
    return [await _grade_in_time(task.reward, problem, talks, task.recipe.solved_by) for problem, talks in pairs]


async def _play_all(task: _HeldOut, generate: Callable[[list[int]], Awaitable[Turn]]) -> list[list[Conversation]]:
    # Half as many as training has in flight, so that training keeps most of the replicas.
    lanes = asyncio.Semaphore(max(1, task.recipe.in_flight // 2))

    async def play(problem: Problem) -> Conversation:
        async with lanes:
            return await task.toolbox._play(task.chat, problem, generate)

    groups = (asyncio.gather(*map(play, [problem] * task.recipe.group_size)) for problem in task.problems)
    return await asyncio.gather(*groups)


async def _patiently(one_try: Callable[[list[int]], Awaitable[Turn]], prompt: list[int]) -> Turn:
    for wait_s in WAITS_S:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            return await one_try(prompt)
        await asyncio.sleep(wait_s)
    return await one_try(prompt)
