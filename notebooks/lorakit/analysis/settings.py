"""A run's settings as a report may show them. A report gets passed around, so it names nothing of the user's."""

import json
import re
from typing import Any

from ..keys import Is, Recipe, keys_that
from .runs import Run

_FREE_TEXT = ("system_prompt", "prompt_suffix")
_IN_A_FOLDER = re.compile(r"(?:/|~/|\w+://).*?([^/?]*)/?(?:\?.*)?", re.DOTALL)


def public_settings(run: Run) -> dict[str, str]:
    """A text for each recipe key, and for each entry of `[trl]`. Private keys and local folders are left out."""
    recipe = {key: value for key, value in _whole_recipe(run).items() if key not in keys_that(Is.PRIVATE)}
    for key, value in recipe.pop("trl", {}).items():
        recipe[f"trl.{key}"] = value
    return {key: _text(value if key in _FREE_TEXT else _without_folders(value)) for key, value in recipe.items()}


def private_settings(run: Run) -> str:
    """Those that may change what a run learns. They only tell runs apart, and are never shown."""
    keys = keys_that(Is.PRIVATE) - keys_that(Is.FREE) - keys_that(Is.CHORE)
    recipe = _whole_recipe(run)
    return json.dumps([recipe.get(key) for key in sorted(keys)])


def _whole_recipe(run: Run) -> dict[str, Any]:
    """A key that is newer than the run has its default. A bare log has no keys."""
    return Recipe().model_dump() | run.recipe if run.recipe else {}


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, str) and (path := _IN_A_FOLDER.fullmatch(value)):
        return f"…/{path[1]}"
    return value


def _text(value: object) -> str:
    if value and isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
