"""What a recipe asks of a model: how a rollout is played, and what it earns."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ..recipe import Recipe
from . import algebra
from .brief import brief
from .calls import off_this_loop, timed
from .chat import Chat, Conversation, Turn
from .lengths import Problem
from .loading import Source
from .reward import BoxedReward
from .reward_calls import call_reward
from .rewards import Rewards, Term, Values
from .scores import Try
from .user_process import UserProcess

Generate = Callable[[list[int]], Awaitable[Turn]]  # the model's reply to a prompt's tokens


class Task:
    """The check, `try`, `filter`, training and evaluation all use this, and differ only in `generate`.

        with Task(recipe, chat) as task:
            talks = [await task.play(problem, generate) for _ in range(recipe.group_size)]
            tries = await task.grade(problem, talks)

    The user's code runs in a `UserProcess`, which lives until `close`. Where it fails, both methods
    raise RewardError. Any number of rollouts may be played at once. Groups are graded one after
    another.

    `checking` is for made-up replies: NaN is refused, and what the code prints is not shown.
    `directory` is where that code starts, if not here.
    """

    def __init__(
        self,
        recipe: Recipe,
        chat: Chat,
        *,
        checking: bool = False,
        directory: Path | None = None,
    ) -> None:
        self.chat, self._recipe, self._checking = chat, recipe, checking
        self._built_in: dict[str, Any] = {"boxed": BoxedReward(recipe.max_tokens, chat.stops), "brief": brief}

        def source_of(label: str) -> Source:
            return Source(label, str(recipe.code_file(label)))

        rewards = [source_of(label) for label in recipe.rewards]
        own_rewards = [source for source in rewards if source.label not in self._built_in]
        tools = [source_of(label) for label in recipe.tool_sources]
        environment = source_of(recipe.environment) if recipe.environment else None
        self._process: UserProcess | None = None
        if own_rewards or recipe.has_tools:
            hidden = [recipe.replica_token_env]
            self._process = UserProcess(
                own_rewards, tools, environment, hidden=hidden, directory=directory, quiet=checking
            )

        weights = recipe.reward_weights or [1.0] * len(rewards)
        scorers = [functools.partial(self._score, source) for source in rewards]
        terms = list(map(Term, _curve_names(rewards), scorers, weights))
        self.rewards = Rewards(terms, recipe.solved_by)

    async def play(self, problem: Problem, generate: Generate) -> Conversation:
        """One whole rollout."""
        if not (self._process and self._recipe.has_tools):
            return await Conversation(self.chat, problem["prompt"]).hold(generate)
        process, environment = self._process, self._recipe.environment
        await process.ready()
        opening = process.ask("open", problem)
        seat, prompt, tools = await timed(f"reset of {environment or 'the tools'}", opening)

        def call_tool(name: str, arguments: Any) -> Awaitable[tuple[str, str]]:
            return process.ask("call_tool", seat, name, arguments, self.chat.tool_timeout_s)

        talk = await Conversation(self.chat, prompt, tools).hold(generate, call_tool)
        reusable = talk.ending != "tool_timeout"  # that tool may still be changing its environment
        closing = process.ask("close", seat, reusable)
        talk.own_rewards = await timed(f"get_reward of {environment}", closing)
        return talk

    async def grade(self, problem: Mapping[str, Any], talks: Sequence[Conversation]) -> list[Try]:
        """One problem's group of rollouts."""
        return await self.rewards.grade(problem, talks)

    @property
    def grader_failures(self) -> int:
        """How often math-verify has died or run out of time, here or under a reward of the user's."""
        return algebra.grader.failures + (self._process.grader_failures if self._process else 0)

    def close(self) -> None:
        if self._process:
            self._process.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _score(self, source: Source, columns: dict[str, Any]) -> Values:
        if built_in := self._built_in.get(source.label):
            work = off_this_loop(lambda: call_reward(built_in, source, columns))
        else:
            assert self._process
            await self._process.ready()
            work = self._process.ask("reward", source, columns, self._checking)
        return await timed(f"reward={source.label}", work)


def _curve_names(rewards: Sequence[Source]) -> list[str]:
    """Functions of one name are told apart by their places."""
    names = [source.name for source in rewards]
    return [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names, 1)]
