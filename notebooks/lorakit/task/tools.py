"""A recipe's tools and environment, by TRL's rules, and the one loop that plays a rollout with them."""

import contextlib
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from ..errors import RewardError
from ..recipe import Recipe
from .calls import _timed
from .chat import Chat, Conversation, Turn
from .code import Code, load
from .lengths import Problem
from .prompts import Message
from .user_reward import as_numbers


class Toolbox:
    """`begin` a conversation, and `end` it to get its environment's reward and free that for the next."""

    def __init__(self, recipe: Recipe) -> None:
        self.tools: list[Callable[..., Any]] = []
        for label in recipe.tool_sources:
            code = Code.of(label, recipe)
            with _blaming("tools", code):
                found = load(code.path, code.name)
                self.tools += found if isinstance(found, list | tuple) else [found]
        self.code = Code.of(recipe.environment, recipe)
        with self.blaming():
            self.environment = load(self.code.path, self.code.name) if recipe.environment else None
        self._idle: list[Any] = []

    def blaming(self) -> contextlib.AbstractContextManager[None]:
        return _blaming("environment", self.code)

    async def _play(
        self, chat: Chat, problem: Problem, generate: Callable[[list[int]], Awaitable[Turn]]
    ) -> Conversation:
        """One whole rollout. Training, evaluation and sampling differ only in `generate`."""
        if self.environment:
            talk = Conversation(chat, *await _timed(f"reset of {self.code.label}", lambda: self.opening(problem)))
        else:
            talk = self.begin(chat, problem)
        while talk.next_prompt:
            talk.add(await generate(talk.next_prompt))
            await talk.call_tools()
        await self.end(talk)
        return talk

    def begin(self, chat: Chat, problem: Problem) -> Conversation:
        return Conversation(chat, *self.opening(problem))

    def opening(self, problem: Problem) -> tuple[list[Message], list[Callable[..., Any]], Any]:
        """The prompt with the environment's first words, every tool, and the environment itself."""
        if not self.environment:
            return problem["prompt"], self.tools, None
        *earlier, last = problem["prompt"]
        with self.blaming():
            try:
                environment = self._idle.pop()
            except IndexError:  # asking first would race with other rollouts' threads
                environment = self.environment()
            observation = environment.reset(**copy.deepcopy(problem))  # it may use up what it is given
            last = last | {"content": last["content"] + ("" if observation is None else observation)}
        methods = inspect.getmembers(environment, inspect.ismethod)
        own = [method for name, method in methods if name not in ("reset", "get_reward") and name[0] != "_"]
        return [*earlier, last], self.tools + own, environment

    async def end(self, talk: Conversation) -> None:
        talk.own_rewards = await self.reward_of(talk._environment)
        if self.environment and talk.ending != "tool_timeout":  # that tool may still be changing it
            self._idle.append(talk._environment)

    async def reward_of(self, environment: Any) -> dict[str, float | None]:
        if not hasattr(environment, "get_reward"):
            return {}
        with self.blaming():
            (number,) = as_numbers([await _timed(f"get_reward of {self.code.label}", environment.get_reward)], 1)
        return {type(environment).__name__: number}


@contextlib.contextmanager
def _blaming(key: str, code: Code) -> Iterator[None]:
    try:
        yield
    except RewardError:
        raise
    except (Exception, SystemExit) as error:
        raise RewardError(f"{key}={code.label} failed:\n{code.explain(error)}") from error
