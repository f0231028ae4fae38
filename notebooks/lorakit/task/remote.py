"""Scores one adapter on a run's held-out problems, with the run's own replicas. Runs in a process of its own."""

import asyncio
import contextlib
import faulthandler
import functools
import pickle
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

from .. import notes, runfolder
from ..errors import RunError
from ..imports import uncollected
from ..recipe import Recipe
from .chat import Chat, Conversation, Turn
from .replies import load_tokenizer
from .scores import Try, grade
from .tools import Toolbox
from .user_reward import HUNG_S, reward_of

REQUEST_TIMEOUT_S = 600  # as TRL's, and longer than the proxy takes to give up on a load
WAITS_S = (0.5, 1, 2, 4, 8, 16, 16, 16)  # between the tries of a request


class _HeldOut:
    def __init__(self, out: Path, pickled_chat: bytes | None) -> None:
        notes.write_to_log()
        recipe = Recipe(**runfolder.read_run(out)["recipe"])
        with uncollected():
            if pickled_chat:
                self.chat = pickle.loads(pickled_chat)
            else:
                self.chat = Chat.of(recipe, *load_tokenizer(recipe.model_in(out)))
        self.recipe = recipe.held_out
        self.problems = runfolder.read_rows(out / runfolder.EVAL_PROBLEMS)
        self.reward = reward_of(recipe, self.chat.stops, out)
        self.toolbox = Toolbox(recipe, out)
        self.runner = asyncio.Runner()  # an environment may hold on to its event loop


_held_out = functools.cache(_HeldOut)  # the process serves every evaluation of its run


def try_on_replicas(out: Path, server: str, adapter: Path, pickled_chat: bytes | None = None) -> list[list[Try]]:
    """Each held-out problem's tries."""
    task = _held_out(out, pickled_chat)
    groups = []
    for problem, talks in zip(task.problems, task.runner.run(_generate(task, server, adapter)), strict=True):
        with _unless_it_hangs():
            groups.append(grade(task.reward, problem, talks))
    return groups


@contextlib.contextmanager
def _unless_it_hangs() -> Iterator[None]:
    faulthandler.dump_traceback_later(HUNG_S, exit=True)  # works even if the user's code holds the interpreter's lock
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


async def _generate(task: _HeldOut, server: str, adapter: Path) -> list[list[Conversation]]:
    recipe = task.recipe
    name = f"lorasync-eval-{secrets.token_hex(4)}-once"  # never TRL's: a retired one of those gets newer weights
    sampling = {"model": name, "max_tokens": recipe.max_tokens, "temperature": recipe.temperature, **recipe.sampling}
    groups: list[list[Conversation]] = [[] for _ in task.problems]
    work = (pair for pair in zip(groups, task.problems, strict=True) for _ in range(recipe.group_size))
    timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)
    settings: dict[str, Any] = {"connector": aiohttp.TCPConnector(limit=0), "headers": {"X-Lorasync-Purpose": "eval"}}

    async def one_after_another(session: aiohttp.ClientSession) -> None:
        for group, problem in work:
            with _unless_it_hangs() if recipe.environment else contextlib.nullcontext():
                talk = task.toolbox.begin(task.chat, problem)
            while talk.next_prompt:
                talk.add(await _complete(session, sampling, talk.next_prompt))
                await talk.call_tools()
            await task.toolbox.end(talk)
            group.append(talk)

    async with aiohttp.ClientSession(server, timeout=timeout, **settings) as session:
        tasks = []
        try:
            await _post(session, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(adapter)}, waits=())
            # Half as many as training has in flight, so that training keeps most of the replicas.
            tasks = [asyncio.create_task(one_after_another(session)) for _ in range(max(1, recipe.in_flight // 2))]
            await asyncio.gather(*tasks)
        finally:
            for each in tasks:
                each.cancel()
            with contextlib.suppress(RunError):
                await _post(session, "/v1/unload_lora_adapter", {"lora_name": name}, waits=())
    return groups


async def _complete(session: aiohttp.ClientSession, sampling: dict[str, Any], prompt: list[int]) -> Turn:
    body = sampling | {"prompt": prompt, "return_token_ids": True}
    response = await _post(session, "/v1/completions", body, WAITS_S)
    if other := response.headers.get("X-Lorasync-Served-Model"):
        raise RunError(f"A request was answered by {other}.")
    (choice,) = (await response.json())["choices"]
    return Turn(prompt, choice["token_ids"], replica=int(response.headers["X-Lorasync-Replica"]))


async def _post(
    session: aiohttp.ClientSession, path: str, body: dict[str, Any], waits: tuple[float, ...]
) -> aiohttp.ClientResponse:
    for wait_s in (0, *waits):
        await asyncio.sleep(wait_s)
        try:
            async with session.post(path, json=body) as response:
                text = await response.text()
        except (aiohttp.ClientError, OSError) as error:
            trouble = str(error) or type(error).__name__
            continue
        if response.status == 200:
            return response
        trouble = f"{response.status} {text[:400]}"
        if response.status < 500:
            break
    raise RunError(f"POST {path}: {trouble}")
