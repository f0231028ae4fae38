"""A reward function from the user's own file, in a form that TRL can send to its rollout process."""

import asyncio
import functools
import inspect
import sys
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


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
