"""Which of the user's files go with their code into a run: what it imports, and what it reads beside itself."""

import ast
import glob
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from .. import runfolder
from ..errors import InputError
from ..recipe import Recipe
from . import beside
from .loading import import_root, installed_name

MOST_BYTES = 20_000_000
MOST_FILES = 1_000


class OwnFiles(NamedTuple):
    """`files` are by their paths in the run folder, and `mains` has that path for each FILE.py:NAME."""

    files: dict[str, Path]
    mains: dict[str, str]


def own_files(recipe: Recipe) -> OwnFiles:
    """Each folder of the user's becomes `code/N/`. A reward that is one file becomes `reward.py`."""
    files: dict[str, Path] = {}
    mains: dict[str, str] = {}
    homes: list[Path] = []
    size = 0
    for label in recipe.own_code:
        main = recipe.code_file(label)
        if installed_name(main):  # it is imported from its package, wherever the run is
            continue
        root = import_root(main)
        if root not in homes:
            homes.append(root)
        home = Path(runfolder.CODE, str(homes.index(root)))
        mains[label] = (home / main.relative_to(root)).as_posix()
        is_a_lone_copy = main.parent == recipe.copies.folder  # what lies beside it is the run's
        for file in [main] if is_a_lone_copy else _with_neighbours(main):
            name = (home / file.relative_to(root)).as_posix()
            size += 0 if name in files else file.stat().st_size
            files[name] = file
            if size > MOST_BYTES or len(files) > MOST_FILES:
                limit = f"{MOST_FILES:,} files and {MOST_BYTES // 10**6} MB"
                cause = f"With {file}, the files that {main.name} imports or names pass the limit of {limit}."
                raise InputError(f"{cause} Put large data in a column of the data set, or in a package.")

    if len(files) == 1 and set(mains) <= set(recipe.rewards):
        return OwnFiles({runfolder.REWARD: files.popitem()[1]}, dict.fromkeys(mains, runfolder.REWARD))
    return OwnFiles(files, mains)


def imported_by(file: Path) -> set[str]:
    """The top-level names of what a file imports, without the standard library and this project."""
    names = set()
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"lorakit", "lorasync"}


def modules_of(main: Path) -> list[Path]:
    """The file, its package if it has one, and what those import from beside them, however indirectly."""
    root, found = import_root(main), [main]

    def add(place: Path) -> None:
        found.extend(file for file in _visible(place, root) if file.suffix == ".py" and file not in found)

    if root != main.parent:
        add(root / main.relative_to(root).parts[0])
    for file in found:
        for name in sorted(imported_by(file)):
            for folder in dict.fromkeys([root, main.parent]):
                add(folder / name if _is_a_package(folder / name) else folder / f"{name}.py")
    return found


def _is_a_package(place: Path) -> bool:
    """A plain folder gives way to an installed package of its name."""
    if (place / "__init__.py").exists():
        return True
    return place.is_dir() and place.name not in metadata.packages_distributions()


def _with_neighbours(main: Path) -> Iterator[Path]:
    root, modules = import_root(main), modules_of(main)
    yield from modules
    homes = {glob.escape(str(folder)) for folder in (root, *(module.parent for module in modules))}
    for pattern in beside.patterns(modules):
        if pattern.rstrip("*/") in homes:  # all that lies beside the code: that names no file
            continue
        if not pattern.startswith(glob.escape(str(root)) + "/"):  # a wildcard above the folder could match all of it
            continue
        for found in map(Path, sorted(glob.glob(pattern, recursive=True))):
            yield from _visible(found, root)


def _visible(place: Path, root: Path) -> Iterator[Path]:
    """The files at or under a place. None is hidden, a link out of the folder or part of a run."""
    real, real_root = place.resolve(), root.resolve()
    if not (place.is_relative_to(root) and real.is_relative_to(real_root)):
        return
    if place.is_symlink() and place.is_dir():
        return
    if any(name.startswith((".", "__pycache__")) for name in (place.name, *real.relative_to(real_root).parts)):
        return
    if place.is_file():
        yield place
    elif place.is_dir() and not (place / runfolder.RUN).exists():
        for child in sorted(place.iterdir()):
            yield from _visible(child, root)
