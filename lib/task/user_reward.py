"""A recipe's reward, in a form that can be sent to another process and that never fails in silence."""

import asyncio
import functools
import inspect
import math
import sys
import textwrap
import traceback
import types
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import RewardError
from ..recipe import Recipe
from .replies import as_text
from .reward import BoxedReward

SLOW_S = 10.0  # for one group: worth a warning
HUNG_S = 280.0  # just before TRL gives up, with no word of the reward


class FileReward:
    """Pickles as a path and a name, and reads the file in whichever process first calls it."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.__name__ = path, name  # TRL logs rewards under `__name__`

    def __getstate__(self) -> dict[str, str]:
        return {"path": self.path, "__name__": self.__name__}

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        module = sys.modules["own_reward"] = types.ModuleType("own_reward")  # dataclasses look it up there
        module.__file__ = self.path
        exec(compile(Path(self.path).read_bytes(), self.path, "exec"), vars(module))
        if not callable(function := getattr(module, self.__name__, None)):
            raise LookupError(f"the file defines no function {self.__name__}")
        return function

    def __call__(self, **columns: Any) -> list[float | None]:
        rewards = self._function(**columns)
        if inspect.iscoroutine(rewards):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already has an event loop
                rewards = thread.submit(asyncio.run, rewards).result()
        return rewards


class CheckedReward:
    """Raises RewardError, with the problem and the user's own lines, where the reward fails.

    None passes, and TRL leaves that reply out of its group. So does NaN, unless `strict` is set, as in the check
    before a launch. Infinity would turn the adapter into NaN.
    """

    strict = False

    def __init__(self, reward: Callable[..., Any], label: str) -> None:
        self.reward, self.label = reward, label
        self.__name__ = getattr(reward, "__name__", type(reward).__name__)

    def __call__(self, **columns: Any) -> list[float | None]:
        try:
            return _numbers(self.reward(**columns), len(columns["completions"]), self.strict)
        except (Exception, SystemExit) as error:
            prompts = columns.get("prompts")
            problem = textwrap.shorten(as_text(prompts[0][-1:]), 200) if prompts else ""
            story = "".join([*self._own_lines(error), *traceback.format_exception_only(error)])
            raise RewardError(f"reward={self.label} failed on the problem {problem!r}:\n{story.rstrip()}") from error

    def _own_lines(self, error: BaseException) -> list[str]:
        copy = getattr(self.reward, "path", None)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == copy]
        original = self.label.rpartition(":")[0]
        return [f'  File "{original}", line {f.lineno}, in {f.name}\n    {f.line}\n' for f in frames[-5:]]


def _numbers(values: Any, count: int, strict: bool) -> list[float | None]:
    wrong = ValueError(
        f"it must return one number for each of {count} completions, finite or None, and not {values!r:.200}"
    )
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple) or len(listed) != count:
        raise wrong
    if any(value is not None and not hasattr(value, "__float__") for value in listed):
        raise wrong
    numbers = [None if value is None else float(value) for value in listed]
    if any(math.isinf(number) or (strict and math.isnan(number)) for number in numbers if number is not None):
        raise wrong
    return [None if number is None or math.isnan(number) else number for number in numbers]


def reward_of(recipe: Recipe, stops: Collection[int], folder: Path | None = None) -> CheckedReward:
    """With a run's `folder`, a reward of the user's own is that folder's copy."""
    if recipe.reward == "boxed":
        return CheckedReward(BoxedReward(recipe.max_tokens, stops), recipe.reward)
    file, _, name = recipe.reward.rpartition(":")
    path = str(folder / runfolder.REWARD) if folder else file
    return CheckedReward(FileReward(path, name), recipe.reward)
