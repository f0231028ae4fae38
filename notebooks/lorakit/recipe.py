"""Makes a `Recipe` from a preset, a TOML file or a run's folder, and from `--set`. keys.py has the keys."""

import contextlib
import difflib
import functools
import json
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from . import trl_fields
from .errors import InputError
from .keys import BUILT_IN, FILE_AND_NAME, Is, Recipe, keys_that
from .presets import PRESETS, for_a_real_model
from .runfolder import RunFolder

# What is left of \boxed, \frac, \right, \times, \text and \theta once TOML has read them
LATEX_READ_AS_AN_ESCAPE = re.compile(r"[\b\f]|\r(?!\n)|\t(imes|ext\w*\{|heta)")


def load_recipe(source: str | Path = "laptop", **changes: Any) -> Recipe:
    """A preset, a TOML file or a run's folder, with changes on top. A file builds on its `preset`, or on `laptop`."""
    return resolve(source, changes)


def resolve(source: str | Path, changes: Mapping[str, Any]) -> Recipe:
    if is_a_run(source):
        run = RunFolder(Path(source).expanduser())
        run.check_copies()
        return changed(run.recipe, changes)
    preset, values = (str(source), {}) if source in PRESETS else _read(Path(source))
    values = _merged(values, _from_here(changes))
    is_large = values.get("model", "toy") not in BUILT_IN
    is_for_a_toy = PRESETS[preset].get("model", "toy") in BUILT_IN
    base = dict(PRESETS[preset])
    if "dataset" in values:  # the preset's held-out problems are of another task
        base["eval_dataset"] = ""
    if is_large and is_for_a_toy:
        device = values.get("device", "cpu")
        max_tokens = _validated(base | for_a_real_model(device), values).max_tokens
        base |= for_a_real_model(device, max_tokens)
    return _validated(base, values)


def is_a_run(source: str | Path) -> bool:
    return source not in PRESETS and RunFolder(Path(source).expanduser()).exists


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """A copy of a recipe, with changes that are read and checked as `load_recipe`'s are."""
    new = _validated(recipe.model_dump(), _from_here(changes))
    return new.with_copies(recipe.copies.without(_named_anew(new, recipe, set(changes))))


def _named_anew(recipe: Recipe, before: Recipe, keys: set[str]) -> list[str]:
    """What the user has just named is read where it lies, even if a run has a copy under that name."""
    names = list(keys & keys_that(Is.PATH))
    for key in keys & keys_that(Is.CODE):
        value = getattr(recipe, key)
        names += [value] if isinstance(value, str) else value
    for key in keys & keys_that(Is.READING):
        names.append("eval_dataset" if key.startswith("eval_") else "dataset")
        is_shared = key.endswith("_column") or (key == "subset" and recipe.eval_dataset == recipe.dataset)
        if is_shared:
            names.append("eval_dataset")
    if not recipe.prompt_suffix and (before.prompt_suffix or _wants_words(recipe) != _wants_words(before)):
        names += ["dataset", "eval_dataset"]  # only the files say whether a prompt should ask for a box
    return names


def _wants_words(recipe: Recipe) -> bool:
    return "brief" in recipe.rewards and "boxed" not in recipe.rewards


def _from_here(changes: Mapping[str, Any]) -> dict[str, Any]:
    changes = dict(changes)
    for key in changes.keys() & keys_that(Is.CODE):
        changes[key] = _each(changes[key], functools.partial(_where_defined, key=key))
    return _anchored(changes, Path.cwd())


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    return [change(one) for one in value] if isinstance(value, list | tuple) else change(value)


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged, and `trl.a.b` is one entry of the table `trl.a`."""
    merged = dict(base)
    for key, value in changes.items():
        if key.startswith("trl."):
            key, *path = key.split(".")
            for name in reversed(path):
                value = {name: value}
        both_are_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_are_tables else value
    return merged


def _validated(base: dict[str, Any], values: dict[str, Any]) -> Recipe:
    for key, value in values.items():
        if key not in Recipe.model_fields:
            raise InputError(f"There is no recipe key {key!r}.{suggestion(key, list(Recipe.model_fields))}")
        if isinstance(value, bool) and Recipe.model_fields[key].annotation is not bool:  # it would pass for 0 or 1
            raise InputError(f"{key} is not a switch, so it cannot be {str(value).lower()}.")
    try:
        recipe = Recipe(**_merged(base, values))
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None
    tuned = [key for key in recipe.model_dump(exclude_defaults=True) if key.startswith("eval_")]
    if tuned and not recipe.eval_dataset and set(tuned) & values.keys():
        raise InputError(f"{tuned[0]} needs held-out problems: set eval_dataset too.")
    return recipe


def parse_setting(setting: str) -> tuple[str, Any]:
    """`KEY=VALUE` from the command line. The value stays text, unless it is a TOML list or is for `trl.`."""
    key, equals, value = setting.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {setting!r}.")
    key = key.strip()
    if key.startswith("trl."):
        return key, _typed(value)
    is_free_text = key in ("system_prompt", "prompt_suffix") and not value.endswith('"]')
    if is_free_text or not value.startswith("["):
        return key, value
    try:
        return key, tomllib.loads(f"v = {value}")["v"]
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'--set {key}: a list is written ["a", "b"] or a,b ({error}).') from None


def _typed(text: str) -> Any:
    """A value in TOML or JSON, or else the text itself."""
    for read in (lambda: tomllib.loads(f"v = {text}")["v"], lambda: json.loads(text)):
        with contextlib.suppress(ValueError):
            return read()
    return {"True": True, "False": False}.get(text, text)


def _read(path: Path) -> tuple[str, dict[str, Any]]:
    if not path.is_file():
        hint = suggestion(str(path), list(PRESETS))
        raise InputError(f"{path} is neither a run, a file nor a preset ({', '.join(PRESETS)}).{hint}")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    for key, value in values.items():
        texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
        if any(map(LATEX_READ_AS_AN_ESCAPE.search, texts)):
            cause = f"between double quotes, TOML reads a backslash in {key} as the start of a control character"
            raise InputError(f"{path}: {cause}. Use single quotes, as in '\\boxed{{}}', or double each backslash.")
    for key in values["trl"] if isinstance(values.get("trl"), dict) else []:
        if key == "preset" or (key in Recipe.model_fields and key not in trl_fields.OWNED):
            raise InputError(f"{path}: {key} stands below [trl], so TOML puts it in that table. Move it above.")
    preset = str(values.pop("preset", "laptop"))
    if preset not in PRESETS:
        raise InputError(f"{path}: there is no preset {preset!r}.{suggestion(preset, list(PRESETS))}")
    return preset, _anchored(values, path.parent)


def _where_defined(function: Any, key: str) -> Any:
    """A reward runs in another process, and perhaps on another machine, so it is passed as its file and name."""
    if not callable(function):
        return function
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module and module.__name__ != "__main__" and getattr(module, name, None) is function:
        return f"{getattr(module, '__file__', '')}:{name}"
    name = name if name.isidentifier() else "score"
    raise InputError(
        f"Your {key} must run in another process, so it must be a top-level name in a file of its own. In a notebook, "
        f'start its cell with `%%writefile {key}.py`, put its imports there too, and pass {key}="{key}.py:{name}".'
    )


def _anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths among the values absolute, so that the recipe means the same from any directory."""

    def path(source: Any) -> Any:
        if not isinstance(source, str | Path) or source in ("", *BUILT_IN):
            return source
        found = folder / Path(source).expanduser()
        return str(found.resolve() if found.exists() else source)

    def code(source: Any) -> Any:
        file, colon, name = str(source).rpartition(":")
        return f"{path(file)}:{name}" if colon else source

    paths = {key: path(values[key]) for key in values.keys() & keys_that(Is.PATH)}
    sources = {key: _each(_listed(values[key]), code) for key in values.keys() & keys_that(Is.CODE)}
    return {**values, **paths, **sources}


def _listed(sources: Any) -> Any:
    """`boxed,a.py:score` as a list. A comma may also be part of a path."""
    parts = [part.strip() for part in sources.split(",")] if isinstance(sources, str) else []
    is_a_list = len(parts) > 1 and all(part in BUILT_IN or FILE_AND_NAME.fullmatch(part) for part in parts)
    return parts if is_a_list else sources


def suggestion(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _explain(error: Mapping[str, Any]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    return f"{error['loc'][0]}={error['input']!r}: {message}." if error["loc"] else message
