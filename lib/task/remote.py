"""Scores one adapter on a run's held-out problems, with the run's own replicas. Runs in a process of its own."""

import asyncio
import contextlib
import faulthandler
import functools
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from .. import notes, runfolder
from ..errors import RunError
from ..imports import uncollected
from ..recipe import Recipe
from .data import Problem, prompt_ids
from .replies import load_tokenizer, reply_text
from .reward import score
from .scores import Try
from .user_reward import HUNG_S, reward_of

REQUEST_TIMEOUT_S = 600  # as TRL's, and longer than the proxy takes to give up on a load
WAITS_S = (0.5, 1, 2, 4, 8, 16, 16, 16)  # between the tries of a request


class _Reply(NamedTuple):
    ids: list[int]
    finish_reason: str
    replica: int


class _HeldOut:
    def __init__(self, out: Path) -> None:
        notes.write_to_log()
        self.recipe = Recipe(**runfolder.read_run(out)["recipe"]).held_out
        with uncollected():
            self.tokenizer, self.stops = load_tokenizer(self.recipe.model_in(out))
        self.problems = runfolder.read_rows(out / runfolder.EVAL_PROBLEMS)
        self.prompts = [prompt_ids(self.tokenizer, problem) for problem in self.problems]
        self.reward = reward_of(self.recipe, self.stops, out)

    def grade(self, problem: Problem, replies: list[_Reply]) -> list[Try]:
        texts = [reply_text(self.tokenizer, reply.ids, self.stops) for reply in replies]
        faulthandler.dump_traceback_later(HUNG_S, exit=True)  # works even if the reward holds the interpreter's lock
        try:
            rewards = score(self.reward, problem, texts, [reply.ids for reply in replies])
        finally:
            faulthandler.cancel_dump_traceback_later()
        graded = zip(texts, rewards, replies, strict=True)
        return [Try(text, reward, len(one.ids), one.finish_reason, one.replica) for text, reward, one in graded]


_held_out = functools.cache(_HeldOut)  # the process serves every evaluation of its run


def try_on_replicas(out: Path, server: str, adapter: Path) -> list[list[Try]]:
    """Each held-out problem's tries."""
    task = _held_out(out)
    groups = asyncio.run(_generate(task, server, adapter))
    return [task.grade(problem, replies) for problem, replies in zip(task.problems, groups, strict=True)]


async def _generate(task: _HeldOut, server: str, adapter: Path) -> list[list[_Reply]]:
    recipe = task.recipe
    name = f"lorasync-eval-{secrets.token_hex(4)}-once"  # never TRL's: a retired one of those gets newer weights
    sampling = {"model": name, "max_tokens": recipe.max_tokens, "temperature": recipe.temperature}
    groups: list[list[_Reply]] = [[] for _ in task.prompts]
    work = (
        (group, prompt) for group, prompt in zip(groups, task.prompts, strict=True) for _ in range(recipe.group_size)
    )
    timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)
    settings: dict[str, Any] = {"connector": aiohttp.TCPConnector(limit=0), "headers": {"X-Lorasync-Purpose": "eval"}}

    async def one_after_another(session: aiohttp.ClientSession) -> None:
        for group, prompt in work:
            group.append(await _complete(session, sampling | {"prompt": prompt, "return_token_ids": True}))

    async with aiohttp.ClientSession(server, timeout=timeout, **settings) as session:
        try:
            await _post(session, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(adapter)}, waits=())
            # Half as many as training has in flight, so that training keeps most of the replicas.
            await asyncio.gather(*(one_after_another(session) for _ in range(max(1, recipe.in_flight // 2))))
        finally:
            work.close()
            with contextlib.suppress(RunError):
                await _post(session, "/v1/unload_lora_adapter", {"lora_name": name}, waits=())
    return groups


async def _complete(session: aiohttp.ClientSession, body: dict[str, Any]) -> _Reply:
    response = await _post(session, "/v1/completions", body, WAITS_S)
    if other := response.headers.get("X-Lorasync-Served-Model"):
        raise RunError(f"A request was answered by {other}.")
    (choice,) = (await response.json())["choices"]
    return _Reply(choice["token_ids"], choice["finish_reason"], int(response.headers["X-Lorasync-Replica"]))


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
