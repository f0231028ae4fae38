"""The card of an adapter or an export. It may be uploaded, so it holds nothing private, only what the records say."""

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
from .prompting import Prompting
from .scores import is_reliable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


def model_card(run: RunFolder, step: int) -> str:
    """The card of the adapter of this step."""
    return _render("card.md.jinja", run, step)


def export_card(run: RunFolder, step: int | None, base_card: Path) -> str:
    """The card of a merged model. It names the licence that the base model's card names."""
    return _render("export_card.md.jinja", run, step, licence=_licence(base_card))


def _licence(card: Path) -> dict[str, Any]:
    import yaml
    from huggingface_hub import metadata_load

    try:
        metadata = metadata_load(card) or {}
    except (OSError, ValueError, yaml.YAMLError):  # a folder may have no README, or one that is no card
        return {}
    return {key: metadata[key] for key in ("license", "license_name", "license_link") if key in metadata}


def _render(template: str, run: RunFolder, step: int | None, **more: Any) -> str:
    about = run.about
    recipe, prompting = Recipe(**about["recipe"]), Prompting.of(run)
    scores = {row["step"]: row for row in runfolder.read_rows(run.path / runfolder.EVAL)}
    reliable = {at: row for at, row in scores.items() if is_reliable(row)}
    best_reward = max((row["reward"] for row in reliable.values()), default=None)
    on_the_hub = not Path(recipe.model_source).is_absolute()

    return _TEMPLATES.get_template(template).render(
        {"run": about, "recipe": recipe, "step": step, "named": _named, "quoted": json.dumps} | more,
        on_the_hub=on_the_hub,
        base=_base_arguments(recipe.model if on_the_hub else "BASE_MODEL", about.get("model_revision")),
        rewards=recipe.rewards or [recipe.environment],
        first=reliable.get(0),
        own=reliable.get(step),
        unreliable=None if step in reliable else scores.get(step),
        is_best=step in reliable and reliable[step]["reward"] == best_reward,
        messages=_messages(prompting),
        has_an_opening=prompting.has_an_opening,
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


def _messages(prompting: Prompting) -> list[dict[str, Any]]:
    """What the recipe adds to a question. Nothing of the data set's is shown, not even its system message."""
    system = [{"role": "system", "content": prompting.system}] if prompting.system else []
    return [*system, {"role": "user", "content": "QUESTION" + prompting.suffix}]


def _named(*sources: str) -> str:
    """As Markdown code, on one line and inside more backticks than it holds in a row, so that it stays text."""
    names = " ".join(", ".join(map(_without_folders, sources)).split())
    fence = "`" + max(re.findall("`+", names), default="")
    return f"{fence} {names} {fence}" if "`" in names else f"`{names}`"


def _without_folders(source: Any) -> Any:
    if isinstance(source, list):
        return [_without_folders(each) for each in source]
    return Path(source).name if Path(source).is_absolute() else source
