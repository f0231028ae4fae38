"""An adapter as a result: its two files, a model card that says only what the run's records say, and a seal."""

import itertools
import json
import re
import shutil
from pathlib import Path
from typing import Any

import jinja2

from .. import runfolder
from ..recipe import CODE_KEYS, PATH_KEYS, Recipe
from ..trl_fields import for_generate
from .data import ASK_FOR_BOX

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# A card is made to be uploaded, and these name the user's own machines and accounts.
PRIVATE_KEYS = {"replica_urls", "replica_token_env", "namespace", "bucket", "trackio", "vllm_args"}
_CARD = Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")


def seal_adapter(source: Path, target: Path, step: int) -> None:
    """Make `target`, a folder of a run, from the adapter in `source`."""
    staged = target.with_name(f".{target.name}.tmp")
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir()
    for name in ADAPTER_FILES:
        shutil.copyfile(source / name, staged / name)
    runfolder.write_text(staged / "README.md", model_card(target.parent, step))
    runfolder.seal(staged)
    shutil.rmtree(target, ignore_errors=True)
    staged.rename(target)


def model_card(out: Path, step: int) -> str:
    run = runfolder.read_run(out)
    recipe = Recipe(**run["recipe"])
    settings = recipe.model_dump(exclude=PRIVATE_KEYS, exclude_defaults=True)
    settings |= {key: _without_folders(settings[key]) for key in settings.keys() & {*PATH_KEYS, *CODE_KEYS}}
    on_the_hub = not Path(recipe.model_source).is_absolute()
    scores = {row["step"]: row for row in runfolder.read_rows(out / runfolder.EVAL)}
    template = jinja2.Template(_CARD, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return template.render(
        {"run": run, "recipe": recipe, "step": step, "named": _named, "quoted": json.dumps},
        on_the_hub=on_the_hub,
        base=recipe.model if on_the_hub else "BASE_MODEL",
        rewards=recipe.rewards or [recipe.environment],
        first=scores.get(0),
        own=scores.get(step),
        is_best=step in scores and scores[step]["reward"] == max(row["reward"] for row in scores.values()),
        messages=_messages(out, recipe),
        sampling=for_generate(recipe.held_out.temperature, recipe.sampling) | {"max_new_tokens": recipe.max_tokens},
        versions=", ".join(f"{name} {version}" for name, version in run["versions"].items()),
        settings="\n".join(f"{key} = {_as_toml(value)}" for key, value in settings.items()),
    )


def _messages(out: Path, recipe: Recipe) -> list[dict[str, Any]]:
    """Of the data it shows only the messages that the prompts have in common, such as a system prompt."""
    prompts = [row["prompt"] for row in itertools.islice(runfolder.each_row(out / runfolder.PROBLEMS), 100)]
    *opening, question = prompts[0]
    shared = [message for message in opening if all(message in prompt for prompt in prompts)]
    suffix = ASK_FOR_BOX if question["content"].endswith(ASK_FOR_BOX) else ""
    return [*shared, {"role": "user", "content": "QUESTION" + (recipe.prompt_suffix or suffix)}]


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _named(*sources: str) -> str:
    """As Markdown code, on one line and inside more backticks than it holds in a row, so that it stays text."""
    names = " ".join(", ".join(map(_without_folders, sources)).split())
    fence = "`" + max(re.findall("`+", names), default="")
    return f"{fence} {names} {fence}" if "`" in names else f"`{names}`"


def _without_folders(source: Any) -> Any:
    if isinstance(source, list):
        return [_without_folders(each) for each in source]
    return Path(source).name if Path(source).is_absolute() else source
