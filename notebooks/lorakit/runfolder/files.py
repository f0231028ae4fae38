"""Reading and writing files so that a kill or a full disk leaves nothing half done."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path in an error that names none, as a full disk's does not."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def write_text(path: Path, text: str) -> None:
    """Write by rename, so that a kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.tmp")
    with writing(path):
        staged.write_text(text, encoding="utf-8")
    staged.replace(path)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def append_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(as_lines(rows))


def as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_rows(path: Path, *, skip_broken: bool = False) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file that may still be growing: a last line with no line break is left out.

    With `skip_broken`, so is any line that is not JSON. A full disk leaves such lines in a record.
    """
    return list(each_row(path, skip_broken=skip_broken))


def each_row(path: Path, *, skip_broken: bool = False) -> Iterator[dict[str, Any]]:
    """`read_rows` for a file that is too large to hold."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") or not line.strip():
                continue
            try:
                yield json.loads(line)
            except ValueError as error:
                if not skip_broken:
                    raise InputError(f"{path} holds a line that is not JSON: {error}") from None


def link_or_copy(source: Path, target: Path) -> None:
    """For a model's weights: a hard link takes no room, and outlives the original's name."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # another disk
        shutil.copyfile(source, target)


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def files_in(folder: Path) -> dict[str, Path]:
    """Every file under the folder, by its path from there."""
    found = filter(Path.is_file, sorted(folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): file for file in found}


def digest(*files: Path) -> str:
    """The SHA-256 of the files' contents, one after another."""
    hasher = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            hashlib.file_digest(content, lambda: hasher)
    return hasher.hexdigest()
