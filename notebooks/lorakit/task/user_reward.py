"""Goes once the rollout worker uses `Task`."""

from typing import Any


class Named:
    def __init__(self, recipe: Any) -> None:
        self.label = ",".join(recipe.rewards)
        self.__name__ = self.label.rpartition(":")[2]

    def __call__(self, **_: Any) -> None:
        raise NotImplementedError


def reward_of(recipe: Any, stops: Any) -> Named:
    return Named(recipe)
