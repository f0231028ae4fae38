"""An adapter as a result: its two files, a model card that says only what the run's records say, and a seal."""

import json
import shutil
from pathlib import Path
from typing import Any

from .. import runfolder
from ..recipe import CODE_KEYS, PATH_KEYS, Recipe

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# A card is made to be uploaded, and these name the user's own machines and accounts.
PRIVATE_KEYS = {"replica_urls", "replica_token_env", "namespace", "bucket", "trackio", "vllm_args"}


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
    names = {key: _without_folders(getattr(recipe, key)) for key in (*PATH_KEYS, *CODE_KEYS)}
    settings |= {key: name for key, name in names.items() if key in settings}
    settings |= {f"trl.{field}": value for field, value in settings.pop("trl", {}).items()}
    rewards = ", ".join(_without_folders(recipe.rewards or [recipe.environment]))
    on_the_hub = not Path(recipe.model_source).is_absolute()
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [
        "---",
        *([f"base_model: {json.dumps(recipe.model)}"] if on_the_hub else []),
        "library_name: peft",
        "pipeline_tag: text-generation",
        "tags: [lora, grpo, trl]",
        "---",
        "",
        f"# A rank-{recipe.rank} LoRA adapter for `{names['model']}`",
        "",
        f"This is the adapter after step {step} of {recipe.steps} of async GRPO on `{names['dataset']}` "
        f"({run['problems']['kept']:,} problems), with the reward `{rewards}`.",
        "",
        "## Scores",
        "",
        *_scores(out, run, step, names["eval_dataset"]),
        "",
        "## How to load it",
        "",
        "```python",
        "from peft import PeftModel",
        "from transformers import AutoModelForCausalLM",
        "",
        f"base = AutoModelForCausalLM.from_pretrained({json.dumps(recipe.model if on_the_hub else 'BASE_MODEL')})",
        'model = PeftModel.from_pretrained(base, "THIS_ADAPTER")',
        "```",
        "",
        "`THIS_ADAPTER` is this folder, or its name on the Hub."
        + ("" if on_the_hub else " `BASE_MODEL` is the base model's folder: it is not on the Hub."),
        "",
        "## Recipe",
        "",
        f"It was trained with {versions}. These settings differ from lorasync's defaults:",
        "",
        "```toml",
        *(f"{key} = {_as_toml(value)}" for key, value in settings.items()),
        "```",
    ]
    return "\n".join(lines) + "\n"


def _scores(out: Path, run: dict[str, Any], step: int, held_out: str) -> list[str]:
    rows = {row["step"]: row for row in runfolder.read_rows(out / runfolder.EVAL)}
    if step not in rows:
        return ["This adapter has not been scored on held-out problems."]
    own = rows[step]
    most, shared = f"pass@{own['samples']}", run["held_out"]["also_in_training"]
    is_best = own["reward"] == max(row["reward"] for row in rows.values())
    lines = [
        f"Measured on {own['problems']:,} held-out problems of `{held_out}`, with eval_samples={own['samples']} at "
        f"temperature {own['temperature']:g}. {shared:,} of them are in the training set too."
        + (" The best of several scores is a little too high, by luck." if is_best else ""),
        "",
        f"| | Mean reward | Standard error | {most} | Tokens | Cut off |",
        "|---|---|---|---|---|---|",
    ]
    at_first = "The adapter that it started from" if run["recipe"].get("init_adapter") else "The base model"
    for label, row in ((at_first, rows.get(0)), ("This adapter", own)):
        if row:
            error = "" if row["reward_se"] is None else f"{row['reward_se']:.3f}"
            cells = [f"{row['reward']:.3f}", error, f"{row[most]:.3f}", f"{row['length']:.0f}", f"{row['cut_off']:.0%}"]
            lines.append(f"| {label} | {' | '.join(cells)} |")
    return lines


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _without_folders(source: Any) -> Any:
    if isinstance(source, list):
        return [_without_folders(each) for each in source]
    return Path(source).name if Path(source).is_absolute() else source
