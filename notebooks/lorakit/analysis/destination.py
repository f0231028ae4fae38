"""Where a report's files go. They replace only what an earlier report wrote, and nobody has edited since."""

import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import runfolder
from ..errors import InputError
from ..runfolder.files import digest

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
        name = f"{name[:LONGEST_NAME]}-{zlib.crc32(os.fsencode(name)):08x}"
    return paths[0].parent / f"report-{name}"


def write_files(folder: Path, files: Mapping[str, bytes]) -> bool:
    """Write all the files, or refuse and write none. Returns whether an earlier report was set aside.

    A seal would not do as the record. It lists a whole folder, and this one may also hold the user's files.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, so the report cannot go there. Choose a folder with --out.")
    sets_aside = _holds_an_unrecorded_report(folder)
    if sets_aside:
        for name in sorted(files, key=lambda name: name == PAGE):  # the page goes last, since it marks the folder
            runfolder.RunFolder(folder).set_aside(folder / name)

    record = _record_in(folder)
    present = [name for name in files if os.path.lexists(folder / name)]
    if foreign := [name for name in present if not _is_one_of(folder / name, record.get(name, []))]:
        raise InputError(
            f"The report would replace {', '.join(foreign)} in {folder}, which it did not write, or which you have "
            "edited since. Rename or delete that, or choose another folder with --out."
        )

    folder.mkdir(parents=True, exist_ok=True)
    staged = {name: folder / f".{name}.tmp" for name in files}
    for name, content in files.items():
        with runfolder.writing(folder / name):
            staged[name].write_bytes(content)

    # Both the old and the new count while the files are replaced, so an interrupt leaves nothing that looks edited.
    new = {name: [digest(file)] for name, file in staged.items()}
    runfolder.write_json(folder / RECORD, {name: record.get(name, []) + new[name] for name in files})
    for name, file in staged.items():
        file.replace(folder / name)
    runfolder.write_json(folder / RECORD, new)
    return sets_aside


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


def _is_one_of(path: Path, digests: list[str]) -> bool:
    return path.is_file() and not path.is_symlink() and digest(path) in digests
