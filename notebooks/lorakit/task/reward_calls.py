"""Calls one reward function on one group of replies, so that it never fails in silence."""

import copy
import inspect
import keyword
import math
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import RewardError
from .calls import awaited
from .loading import Source
from .replies import as_text


def call_reward(
    function: Callable[..., Any], source: Source, columns: dict[str, Any], strict: bool = False
) -> list[float | None]:
    """Raises RewardError, with the problem and the user's own lines, where the reward fails."""
    count = len(columns["completions"])
    problem = textwrap.shorten(as_text(columns["prompts"][0][-1:]), 200)
    try:
        arguments = _taken_by(function, with_python_names(columns))
        return as_numbers(awaited(function(**arguments)), count, strict)
    except BaseException as error:
        story = source.explain(error)
        raise RewardError(f"reward={source.label} failed on the problem {problem!r}:\n{story}") from error


def with_python_names(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The column `order id` is also `order_id`, and `class` also `class_`, so that a function can name them."""
    named = dict(columns)
    for name, value in columns.items():
        plain = name if name.isidentifier() else re.sub(r"\W+", "_", name).strip("_")
        plain += "_" if keyword.iskeyword(plain) else ""
        if plain.isidentifier() and plain not in named:
            named[plain] = copy.deepcopy(value)
    return named


def _taken_by(function: Callable[..., Any], columns: dict[str, Any]) -> dict[str, Any]:
    """A function with no **kwargs gets only what it names."""
    parameters = inspect.signature(function).parameters.values()
    by_name = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    missing = [each.name for each in by_name if each.default is each.empty and each.name not in columns]
    if missing:
        cause = f"it wants {', '.join(missing)}, and a reward here is given {', '.join(columns)}."
        raise TypeError(f"{cause} Rename or remove that argument, or add such a column to the data set.")
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return columns
    return {each.name: columns[each.name] for each in by_name if each.name in columns}


def as_numbers(values: Any, count: int, strict: bool = False) -> list[float | None]:
    """NaN becomes None, unless `strict` refuses it, as the check before a launch does.

    Infinity is always refused, since it would turn the adapter into NaN.
    """
    wanted = f"one number for each of {count} completions, finite or None"
    wrong = ValueError(f"it must return {wanted}, and not {values!r:.200}")
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple) or len(listed) != count:
        raise wrong
    numbers: list[float | None] = []
    for value in listed:
        if value is not None and not hasattr(value, "__float__"):
            raise wrong
        number = math.nan if value is None else float(value)
        if math.isinf(number) or (strict and value is not None and math.isnan(number)):
            raise wrong
        numbers.append(None if math.isnan(number) else number)
    return numbers
