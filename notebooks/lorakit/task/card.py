"""An adapter's model card. It is made to be uploaded, so it holds nothing private, and only what the records say."""

import json
import re
from pathlib import Path
from typing import Any

import jinja2
import tomlkit

from .. import runfolder
from ..keys import Is, Recipe, keys_that
from ..runfolder import RunFolder
from ..trl_fields import for_generate
from .data import ASK_FOR_BOX
from .scores import is_reliable

_TEMPLATE = jinja2.Template(
    Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8"),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


def model_card(run: RunFolder, step: int) -> str:
    about = run.about
    recipe = Recipe(**about["recipe"])
    scores = {row["step"]: row for row in runfolder.read_rows(run.path / runfolder.EVAL)}
    reliable = {at: row for at, row in scores.items() if is_reliable(row)}
    best_reward = max((row["reward"] for row in reliable.values()), default=None)
    first_prompt = next(runfolder.each_row(run.path / runfolder.PROBLEMS))["prompt"]
    on_the_hub = not Path(recipe.model_source).is_absolute()

    return _TEMPLATE.render(
        {"run": about, "recipe": recipe, "step": step, "named": _named, "quoted": json.dumps},
        on_the_hub=on_the_hub,
        base=_base_arguments(recipe.model if on_the_hub else "BASE_MODEL", about.get("model_revision")),
        rewards=recipe.rewards or [recipe.environment],
        first=reliable.get(0),
        own=reliable.get(step),
        unreliable=None if step in reliable else scores.get(step),
        is_best=step in reliable and reliable[step]["reward"] == best_reward,
        messages=_messages(recipe, first_prompt),
        has_an_opening=len(first_prompt) > 1 + bool(recipe.system_prompt),
        sampling=for_generate(recipe.held_out.temperature, recipe.sampling) | {"max_new_tokens": recipe.max_tokens},
        versions=", ".join(f"{name} {version}" for name, version in about["versions"].items()),
        settings=tomlkit.dumps(_public_settings(recipe)).strip(),
    )


def _base_arguments(model: str, revision: str | None) -> str:
    return json.dumps(model) + (f", revision={json.dumps(revision)}" if revision else "")


def _public_settings(recipe: Recipe) -> dict[str, Any]:
    settings = recipe.model_dump(exclude=keys_that(Is.PRIVATE), exclude_defaults=True)
    for key in settings.keys() & keys_that(Is.PATH | Is.CODE):
        settings[key] = _without_folders(settings[key])
    return _without_nulls(settings)


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """TOML has none."""
    kept = {key: value for key, value in table.items() if value is not None}
    return {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _messages(recipe: Recipe, first_prompt: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What the recipe adds to a question. Nothing of the data set's is shown, not even its system message."""
    system = [{"role": "system", "content": recipe.system_prompt}] if recipe.system_prompt else []
    asks_for_a_box = first_prompt[-1]["content"].endswith(ASK_FOR_BOX)
    suffix = recipe.prompt_suffix or (ASK_FOR_BOX if asks_for_a_box else "")
    return [*system, {"role": "user", "content": "QUESTION" + suffix}]


def _named(*sources: str) -> str:
    """As Markdown code, on one line and inside more backticks than it holds in a row, so that it stays text."""
    names = " ".join(", ".join(map(_without_folders, sources)).split())
    fence = "`" + max(re.findall("`+", names), default="")
    return f"{fence} {names} {fence}" if "`" in names else f"`{names}`"


def _without_folders(source: Any) -> Any:
    if isinstance(source, list):
        return [_without_folders(each) for each in source]
    return Path(source).name if Path(source).is_absolute() else source
