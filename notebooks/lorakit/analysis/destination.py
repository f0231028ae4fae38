"""Where a report's files go. They replace only what an earlier report wrote, and nobody has edited since."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import runfolder
from ..errors import InputError

RECORD = ".written.json"  # for each file, the digests of what the kit may have left there
PAGE = "report.html"
LONGEST_NAME = 60


def default_folder(sources: Sequence[Path]) -> Path:
    """Inside a lone folder, beside a lone file, and for several a new folder beside the first."""
    first = sources[0]
    if len(sources) == 1:
        return first / "report" if first.is_dir() else first.with_name(f"{first.stem}-report")

    paths = [source.resolve() for source in sources]
    shared = os.path.commonpath([path.parent for path in paths])
    names = [str(path.relative_to(shared)) for path in paths]
    name = re.sub(r"[^\w.-]+", "-", "-vs-".join(names))
    if len(name) > LONGEST_NAME:
        name = f"{name[:LONGEST_NAME]}-{_digest(os.fsencode(name))[:8]}"
    return paths[0].parent / f"report-{name}"


def write_files(folder: Path, files: Mapping[str, bytes]) -> Path | None:
    """Write all the files, or refuse and write none. Returns where an earlier report was moved to, if one was."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, so the report cannot go there. Choose a folder with --out.")
    record = _record_in(folder)
    moved_to = _move_aside(folder, list(files)) if _holds_an_unrecorded_report(folder) else None

    present = [name for name in files if os.path.lexists(folder / name)]
    if foreign := [name for name in present if not _is_one_of(folder / name, record.get(name, []))]:
        raise InputError(
            f"The report would replace {', '.join(foreign)} in {folder}, which it did not write, or which you have "
            "edited since. Rename or delete that, or choose another folder with --out."
        )

    # Both the old and the new count while the files are written, so an interrupt leaves nothing that looks edited.
    new = {name: [_digest(content)] for name, content in files.items()}
    runfolder.write_json(folder / RECORD, {name: record.get(name, []) + new[name] for name in files})
    for name, content in files.items():
        staged = folder / f".{name}.tmp"
        with runfolder.writing(folder / name):
            staged.write_bytes(content)
        staged.replace(folder / name)
    runfolder.write_json(folder / RECORD, new)
    return moved_to


def _record_in(folder: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((folder / RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _holds_an_unrecorded_report(folder: Path) -> bool:
    """A copy that left hidden files behind is one. Nothing tells whether its files were edited, so they are kept."""
    page = folder / PAGE
    if (folder / RECORD).exists() or not page.is_file():
        return False
    with page.open("rb") as file:
        return b"<title>lorasync report</title>" in file.read(1000)


def _move_aside(folder: Path, names: list[str]) -> Path:
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    target = next(path for path in candidates if not os.path.lexists(path))
    target.mkdir()
    for name in sorted(names, key=lambda name: name == PAGE):  # the page goes last, since it marks the folder
        if (folder / name).is_file():
            (folder / name).rename(target / name)
    return target


def _is_one_of(path: Path, digests: list[str]) -> bool:
    return path.is_file() and not path.is_symlink() and _digest(path.read_bytes()) in digests


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
