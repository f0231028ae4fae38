"""Everything that is there only to read the run folders of earlier releases."""

import hashlib
import re
from pathlib import Path
from typing import Any

from ..keys import BUILT_IN, Recipe
from ..presets import for_a_real_model
from .files import digest, write_text
from .names import ADAPTER_FILES, CODE, EVAL_PROBLEMS, INIT, PROBLEMS, REWARD, label_of

# `boxed` was once logged under its class's name, so a resumed run may have both.
REWARD_NAMES = {"BoxedReward": "boxed"}

# The presets once set expected_step_s to these, which then meant "scale the published pace".
_PRESETS_PACES = (30.0, 25.025, 8.025, 7.300000000000001, 6.8500000000000005, 6.35, 4.8)

# The kit's modules were once part of `lorasync`, and a stored reward may import them from there.
_OLD_IMPORTS = {
    re.compile(rb"\blorasync\.train(?=(\.|\s+import\s+)(reward|data|evaluate)\b)"): b"lorakit.task",
    re.compile(rb"\blorasync(?=\.(task|local|launch|analysis|errors|recipe|runfolder)\b)"): b"lorakit",
}


def upgraded(about: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A run.json that has no id, with what this release records."""
    recipe = Recipe(**about["recipe"])
    if recipe.expected_step_s in _PRESETS_PACES:
        recipe = recipe.model_copy(update={"expected_step_s": 0})

    old_digests = about.get("inputs", {})
    inputs = {key: old_digests[key] for key in ("dataset", "eval_dataset") if key in old_digests}
    code = _code_names(recipe, folder)
    for name, recorded in _copies(recipe, code, old_digests, folder).items():
        file = folder / name
        is_as_written = file.exists() and recorded in (None, digest(file))
        inputs[name] = _digest_once_migrated(file) if is_as_written else recorded
    sets = [name for name in (PROBLEMS, EVAL_PROBLEMS) if (folder / name).exists()]
    return about | {
        "id": label_of(folder),  # a run was known by its folder's name, on Jobs too
        "recipe": recipe.model_dump(),
        "inputs": inputs,
        "problem_sets": {name: digest(folder / name) for name in sets},
        "code": code,
        "launched": recipe.backend == "jobs",
    }


def has_old_imports(file: Path) -> bool:
    return file.suffix == ".py" and file.exists() and _with_todays_imports(file.read_bytes()) != file.read_bytes()


def migrate_imports(file: Path) -> None:
    """Point the run's copy of a Python file at the modules' present names."""
    write_text(file, _with_todays_imports(file.read_bytes()).decode())


def other_digests(path: Path) -> list[str]:
    """What else an older run may have recorded for a file or folder that has not changed since."""
    if path.is_dir():  # the files in hidden folders once counted
        return [digest(*filter(Path.is_file, sorted(path.rglob("[!.]*"))))]
    return [_digest_once_migrated(path)] if path.suffix == ".py" else []


def as_begun(recipe: Recipe, stored: Recipe) -> Recipe:
    """A real model once had other defaults, with no share_prompts. A run that trained with those keeps them."""
    if recipe.model in BUILT_IN or not recipe.share_prompts or stored.share_prompts:
        return recipe
    defaults = for_a_real_model(recipe.device, recipe.max_tokens)
    by_default = {key for key, value in defaults.items() if getattr(recipe, key) == value}
    return recipe.model_copy(update=stored.model_dump(include=by_default))


def _copies(recipe: Recipe, code: dict[str, str], old_digests: dict[str, str], folder: Path) -> dict[str, str | None]:
    """The copies that the kit made, each with its digest if one was kept. Those were kept by the originals' paths."""
    copies: dict[str, str | None] = {f"{INIT}/{name}": None for name in ADAPTER_FILES if (folder / INIT).is_dir()}
    for label, name in code.items():
        main = Path(label.rpartition(":")[0])
        is_the_reward = recipe.rewards == [label]
        copies[name] = old_digests.get("reward" if is_the_reward else str(main))
        for path, recorded in old_digests.items():
            if name != REWARD and Path(path).is_relative_to(main.parent):
                beside = Path(name).parent / Path(path).relative_to(main.parent)
                if (folder / beside).exists():
                    copies[beside.as_posix()] = recorded
    return {name: recorded for name, recorded in copies.items() if recorded or (folder / name).exists()}


def _code_names(recipe: Recipe, folder: Path) -> dict[str, str]:
    files = {label: Path(label.rpartition(":")[0]) for label in recipe.own_code}
    if not (folder / CODE).is_dir():
        return dict.fromkeys(files, REWARD)
    homes = list(dict.fromkeys(file.parent for file in files.values()))
    return {label: f"{CODE}/{homes.index(file.parent)}/{file.name}" for label, file in files.items()}


def _with_todays_imports(source: bytes) -> bytes:
    for old, new in _OLD_IMPORTS.items():
        source = old.sub(new, source)
    return source


def _digest_once_migrated(file: Path) -> str:
    if file.suffix != ".py":
        return digest(file)
    return hashlib.sha256(_with_todays_imports(file.read_bytes())).hexdigest()
