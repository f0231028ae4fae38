"""A recipe's reward, in a form that can be sent to another process and that never fails in silence."""

import functools
import inspect
import itertools
import math
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ..errors import RewardError
from ..recipe import Recipe
from .calls import HUNG_S as HUNG_S
from .calls import SLOW_S as SLOW_S
from .calls import _awaited
from .code import Code, load
from .replies import as_text
from .reward import BoxedReward, brief


class FileReward:
    """Pickles as a path and a name, and reads the file in whichever process first calls it."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.__name__ = path, name  # TRL logs rewards under `__name__`

    def __getstate__(self) -> dict[str, str]:
        return {"path": self.path, "__name__": self.__name__}

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return load(self.path, self.__name__)

    def __call__(self, **columns: Any) -> list[float | None]:
        return _awaited(self._function(**_taken_by(self._function, columns)))


def _taken_by(function: Callable[..., Any], columns: dict[str, Any]) -> dict[str, Any]:
    """A function with no **kwargs gets only what it names."""
    parameters = inspect.signature(function).parameters.values()
    by_name = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if missing := [each.name for each in by_name if each.default is each.empty and each.name not in columns]:
        cause = f"it wants {', '.join(missing)}, and a reward here is given {', '.join(columns)}."
        raise TypeError(f"{cause} Rename or remove that argument, or add such a column to the data set.")
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return columns if takes_all else {each.name: columns[each.name] for each in by_name if each.name in columns}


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
            return as_numbers(self.reward(**columns), len(columns["completions"]), self.strict)
        except (Exception, SystemExit) as error:
            prompts = columns.get("prompts")
            problem = textwrap.shorten(as_text(prompts[0][-1:]), 200) if prompts else ""
            story = Code(self.label, getattr(self.reward, "path", "")).explain(error)
            raise RewardError(f"reward={self.label} failed on the problem {problem!r}:\n{story}") from error


class WeightedRewards:
    """The weighted sum of the rewards that are not None. `parts` holds the last call's values, unweighted."""

    def __init__(self, rewards: dict[str, CheckedReward], weights: Sequence[float]) -> None:
        self._rewards, self._weights = rewards, weights or [1.0] * len(rewards)
        self.label, self.__name__ = ",".join(reward.label for reward in rewards.values()), "weighted_sum"
        self.parts: dict[str, list[float | None]] = {}

    def __call__(self, **columns: Any) -> list[float | None]:
        self.parts = {name: reward(**columns) for name, reward in self._rewards.items()}
        replies = range(len(columns["completions"]))
        return [total([values[reply] for values in self.parts.values()], self._weights) for reply in replies]


def total(values: Sequence[float | None], weights: Iterable[float] = itertools.repeat(1.0)) -> float | None:
    terms = [value * weight for value, weight in zip(values, weights, strict=False) if value is not None]
    return sum(terms) if terms else None


def as_numbers(values: Any, count: int, strict: bool = False) -> list[float | None]:
    wanted = f"one number for each of {count} completions, finite or None"
    wrong = ValueError(f"it must return {wanted}, and not {values!r:.200}")
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple) or len(listed) != count:
        raise wrong
    if any(value is not None and not hasattr(value, "__float__") for value in listed):
        raise wrong
    numbers = [None if value is None else float(value) for value in listed]
    if any(math.isinf(number) or (strict and math.isnan(number)) for number in numbers if number is not None):
        raise wrong
    return [None if number is None or math.isnan(number) else number for number in numbers]


def rewards_of(recipe: Recipe, stops: Collection[int]) -> dict[str, CheckedReward]:
    """By the names of their curves."""
    codes = [Code.of(label, recipe) for label in recipe.rewards]
    names = [code.name for code in codes]
    rewards = {}
    for number, code in enumerate(codes, 1):
        built_in: dict[str, Any] = {"boxed": BoxedReward(recipe.max_tokens, stops), "brief": brief}
        reward = built_in.get(code.label) or FileReward(code.path, code.name)
        name = code.name if names.count(code.name) == 1 else f"{code.name}_{number}"
        rewards[name] = CheckedReward(reward, code.label)
    return rewards


def reward_of(recipe: Recipe, stops: Collection[int]) -> CheckedReward | WeightedRewards:
    """The recipe's rewards as one function, since TRL has no weights."""
    rewards = rewards_of(recipe, stops)
    if len(rewards) == 1 and not recipe.reward_weights:
        return rewards.popitem()[1]
    return WeightedRewards(rewards, recipe.reward_weights)
