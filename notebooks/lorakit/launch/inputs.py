"""What a run is made from. It is known by content, so that the files may move, and the run with them."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError
from ..keys import BUILT_IN, Is, Recipe, keys_that
from ..runfolder import RunFolder, older
from ..runfolder.files import digest, files_in
from ..task.loading import installed_name
from ..task.own_files import own_files
from ..task.tables import SUFFIXES

DATA_KEYS = ("dataset", "eval_dataset")
MODEL_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json"),
    *("*.safetensors", "pytorch_model*.bin", "*.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken"),
)
_ON_THE_HUB = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def model_files(recipe: Recipe) -> dict[str, Path]:
    """Those of a model that is a folder, by their paths in a run. Whatever else the folder holds stays there."""
    folder = Path(recipe.model_source)
    if not (folder.is_absolute() and folder.is_dir()):
        return {}
    files = [file for file in sorted(folder.iterdir()) if file.is_file() and not file.name.startswith(".")]
    own = [file for file in files if any(fnmatchcase(file.name, pattern) for pattern in MODEL_FILES)]
    return {f"{runfolder.MODEL}/{file.name}": file for file in own}


def model_revision(recipe: Recipe) -> str | None:
    """The commit of a Hub model: a run's own, or else the one that this machine has just loaded."""
    if recipe.model_revision or Path(recipe.model_source).is_dir():
        return recipe.model_revision
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(recipe.model, "config.json")).parent.name  # the cache names a folder after it


def data_digests(recipe: Recipe) -> dict[str, str]:
    """Of each data set that is a file or folder, by key. A run's copy stands for the file that it was made from."""
    digests = {}
    for key in DATA_KEYS:
        source = getattr(recipe, key)
        if recipe.copies.folder and key in recipe.copies.files:
            if recorded := RunFolder(recipe.copies.folder).about["inputs"].get(key):
                digests[key] = recorded
        elif _is_here(source):
            digests[key] = _digest_of_data(Path(source))
    return digests


def hub_names(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Each key whose value is no file here, and so must be on the Hub. Refuses a value that cannot be."""
    sources = {key: getattr(recipe, key) for key in sorted(keys_that(Is.PATH))}
    for label in recipe.own_code:
        if not installed_name(recipe.code_file(label)):
            sources[label] = label.rpartition(":")[0]
    for name, source in sources.items():
        if source in ("", *BUILT_IN) or name in recipe.copies.files or Path(source).exists():
            continue
        if source.lower().endswith((*SUFFIXES, ".xlsx", ".py")) or not _ON_THE_HUB.fullmatch(source):
            raise InputError(f"{name}: there is no file or folder {source}.")
        yield name, source


def could_be_the_same(recipe: Recipe, stored: Recipe, key: str, recorded: dict[str, str]) -> bool:
    """Whether a path or code key differs at most in where its files lie. `recorded` are the digests."""
    new, old = getattr(recipe, key), getattr(stored, key)
    if key in keys_that(Is.PATH):
        is_at_hand = _is_here(new) or key in recipe.copies.files
        part = {"model": runfolder.MODEL, "init_adapter": runfolder.INIT}.get(key, key)
        has_a_digest = any(name.partition("/")[0] == part for name in recorded)
        has_moved = not Path(old).exists() and Path(old).name == Path(new).name  # all that an older run can tell
        return _same_source(new, old, is_at_hand and (has_a_digest or has_moved))
    new_labels, old_labels = ([value] if isinstance(value, str) else value for value in (new, old))
    if len(new_labels) != len(old_labels):
        return False
    for new_label, old_label in zip(new_labels, old_labels, strict=True):
        new_file, _, new_name = new_label.rpartition(":")
        old_file, _, old_name = old_label.rpartition(":")
        if new_name != old_name or not _same_source(new_file, old_file, recipe.code_file(new_label).is_file()):
            return False
    return True


def changed_file(recipe: Recipe, run: RunFolder) -> str | None:
    """A file that the recipe names, and that differs from what the run was made from. One that is gone does not."""
    about = run.about
    recorded, stored = about["inputs"], Recipe(**about["recipe"])
    for key, now in data_digests(recipe).items():
        source = getattr(recipe, key)
        if recorded.get(key, now) not in (now, *older.other_digests(Path(source))):
            return source

    for part, files in {runfolder.MODEL: model_files(recipe), runfolder.INIT: _adapter_files(recipe)}.items():
        names = {name for name in recorded if name.startswith(f"{part}/")}
        if names and files and (name := _first_change(files, recorded, names)):
            return str(files.get(name) or next(iter(files.values())).parent)

    return _changed_code(recipe, stored, about)


def _changed_code(recipe: Recipe, stored: Recipe, about: dict[str, Any]) -> str | None:
    mains = {}  # by the names that the run has for them, since they may have been renamed
    for label, old_label in zip(recipe.own_code, stored.own_code, strict=True):
        if old_label in about["code"] and recipe.code_file(label).is_file():
            mains[about["code"][old_label]] = recipe.code_file(label)
    others = {}
    if all(recipe.code_file(label).is_file() for label in recipe.own_code):
        try:
            code = own_files(recipe)
        except (SyntaxError, ValueError) as error:  # it could be read when the run began
            return getattr(error, "filename", None) or ", ".join(recipe.own_code)
        others = {name: file for name, file in code.files.items() if name not in code.mains.values()}
    files = mains | others
    name = _first_change(files, about["inputs"], set())
    return str(files[name]) if name else None


def _same_source(new: str, old: str, is_at_hand: bool) -> bool:
    if not Path(old).is_absolute() or new in ("", *BUILT_IN):
        return new == old
    is_the_old_path = Path(old).parts[-len(Path(new).parts) :] == Path(new).parts
    return is_at_hand or is_the_old_path  # `changed_file` compares the contents


def _first_change(files: dict[str, Path], recorded: dict[str, str], expected: set[str]) -> str | None:
    for name, file in files.items():
        if recorded.get(name) not in (digest(file), *older.other_digests(file)):
            return name
    return min(expected - files.keys(), default=None)


def _adapter_files(recipe: Recipe) -> dict[str, Path]:
    if not _is_here(recipe.init_adapter_source):
        return {}
    folder = Path(recipe.init_adapter_source)
    if RunFolder(folder).exists:
        folder /= runfolder.FINAL
    return {f"{runfolder.INIT}/{name}": folder / name for name in runfolder.ADAPTER_FILES if (folder / name).exists()}


def _is_here(source: str) -> bool:
    return source not in ("", *BUILT_IN) and Path(source).exists()


def _digest_of_data(path: Path) -> str:
    if path.is_file():
        return digest(path)
    visible = [file for name, file in files_in(path).items() if not name.startswith(".") and "/." not in name]
    return digest(*visible)
