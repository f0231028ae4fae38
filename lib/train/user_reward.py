"""A reward function from the user's own file, in a form that TRL can send to its rollout process."""

import functools
import runpy
from collections.abc import Callable
from typing import Any


class FileReward:
    """Pickles as a path and a name, and reads the file in whichever process first calls it."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.__name__ = path, name  # TRL logs rewards under `__name__`

    def __call__(self, **columns: Any) -> list[float | None]:
        return _function(self.path, self.__name__)(**columns)


@functools.cache
def _function(path: str, name: str) -> Callable[..., list[float | None]]:
    names = runpy.run_path(path)
    if not callable(names.get(name)):
        raise LookupError(f"the file defines no function {name}")
    return names[name]
