"""A seal lists what the kit wrote into a folder. So it shows a folder that is half written, or has been edited."""

import json
import re
from pathlib import Path

from .files import digest, files_in, write_json
from .names import CARD, DIGESTS, MANIFEST


def seal(folder: Path) -> None:
    """List every file with its size. A bucket may show files in any order, so a bare marker would prove nothing."""
    files = _contents(folder)
    write_json(folder / DIGESTS, {name: digest(file) for name, file in files.items()})
    write_json(folder / MANIFEST, {name: file.stat().st_size for name, file in files.items()})


def sealed_files(folder: Path) -> dict[str, Path]:
    """What is left of the files that the kit wrote there, with the seal itself."""
    names = [*_listed(folder / MANIFEST), DIGESTS, MANIFEST]
    return {name: folder / name for name in names if (folder / name).is_file()}


def needed_sizes(manifest: dict[str, int]) -> dict[str, int]:
    """The model card is there to be edited, and nothing needs it."""
    return {name: size for name, size in manifest.items() if name != CARD}


def is_complete(folder: Path) -> bool:
    """Whether each file of the seal is there, at its full size."""
    try:
        sizes = needed_sizes(json.loads((folder / MANIFEST).read_text()))
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def is_untouched(folder: Path) -> bool:
    """Whether the folder holds nothing but what the kit sealed, as it was then. Only such a folder may be deleted."""
    files = _contents(folder)
    if (folder / DIGESTS).exists():
        digests = _listed(folder / DIGESTS)
        return all(digests.get(name) == digest(file) for name, file in files.items())
    sizes = _listed(folder / MANIFEST)  # all that an older seal has
    return all(sizes.get(name) == file.stat().st_size for name, file in files.items())


def checkpoint_folders(folder: Path) -> list[Path]:
    """Complete or not, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def checkpoints(folder: Path) -> list[Path]:
    """The complete ones, oldest first."""
    return list(filter(is_complete, checkpoint_folders(folder)))


def last_checkpoint(folder: Path) -> Path | None:
    return next(reversed(checkpoints(folder)), None)


def step_of(checkpoint: Path | None) -> int:
    return int(checkpoint.name.rpartition("-")[2]) if checkpoint else 0


def _contents(folder: Path) -> dict[str, Path]:
    of_the_seal = (MANIFEST, DIGESTS, f".{MANIFEST}.tmp", f".{DIGESTS}.tmp")
    return {name: file for name, file in files_in(folder).items() if name not in of_the_seal}


def _listed(file: Path) -> dict[str, object]:
    try:
        return json.loads(file.read_text())
    except (OSError, ValueError):
        return {}
