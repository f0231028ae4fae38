"""The user's own Python: which files go with it into a run, and loading it from there."""

import ast
import functools
import re
import sys
import traceback
import types
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from .. import runfolder
from ..errors import InputError
from ..recipe import Recipe

MOST_BYTES = 20_000_000
MOST_FILES = 1_000
_NAME_IN_A_STRING = re.compile(r"(?:\./)?(?=[^/]*\w)([\w *?.+-]{1,200})(?:/.*)?")


class Code(NamedTuple):
    """`label` is FILE.py:NAME as the recipe has it, and `path` the file to run: that one, or a run's copy."""

    label: str
    path: str

    @classmethod
    def of(cls, label: str, recipe: Recipe, folder: Path | None = None) -> "Code":
        file = _file(label)
        if not folder or label not in recipe.own_code:
            return cls(label, str(file))
        if not (folder / runfolder.CODE).is_dir():
            return cls(label, str(folder / runfolder.REWARD))
        return cls(label, str(folder / _home(file, recipe) / file.name))

    @property
    def name(self) -> str:
        return self.label.rpartition(":")[2]

    def explain(self, error: BaseException) -> str:
        """The exception, after the last few of the user's own lines that led to it."""
        copy, original = Path(self.path), _file(self.label)
        lines = []
        for frame in traceback.extract_tb(error.__traceback__):
            file = Path(frame.filename)
            if file == copy or str(file) in _loaded:
                is_beside = file != copy and file.is_relative_to(copy.parent)
                shown = original.parent / file.relative_to(copy.parent) if is_beside else original
                lines.append(f'  File "{shown}", line {frame.lineno}, in {frame.name}\n    {frame.line}\n')
        return "".join([*lines[-5:], *traceback.format_exception_only(error)]).rstrip()


def files_to_ship(recipe: Recipe) -> dict[str, Path]:
    """By their names in the run folder. A reward that is one file goes as release 0.1 had it."""
    files: dict[str, Path] = {}
    size = 0
    for main in dict.fromkeys(map(_file, recipe.own_code)):
        for file in _with_neighbours(main):
            name = (_home(main, recipe) / file.relative_to(main.parent)).as_posix()
            size += 0 if name in files else file.stat().st_size
            files[name] = file
            if size > MOST_BYTES or len(files) > MOST_FILES:
                limit = f"{MOST_FILES:,} files and {MOST_BYTES // 10**6} MB"
                cause = f"With {file}, the files that {main.name} imports or names pass the limit of {limit}."
                raise InputError(f"{cause} Put large data in a column of the data set, or in a package.")
    is_one_reward = len(files) == 1 and set(recipe.own_code) <= set(recipe.rewards)
    return {runfolder.REWARD: files.popitem()[1]} if is_one_reward else files


def imported_by(file: Path) -> set[str]:
    """The top-level names of what a file imports, without the standard library and this project."""
    names = set()
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"lorakit", "lorasync"}


def load(path: str, name: str) -> Any:
    """Rewards and tools of one file share its module, until that file or one that it imports is edited."""
    files = _modules(Path(path))
    module = _run(Path(path), tuple((file, file.stat().st_mtime_ns) for file in files))
    if not hasattr(module, name):
        raise LookupError(f"the file defines no function {name}")
    return getattr(module, name)


_loaded: set[str] = set()  # the user's Python files in this process


@functools.cache
def _run(path: Path, stamps: tuple[tuple[Path, int], ...]) -> types.ModuleType:
    _loaded.update(str(file) for file, _ in stamps)
    neighbours = {file.relative_to(path.parent).parts[0].removesuffix(".py") for file, _ in stamps[1:]}
    for known in [known for known in sys.modules if known.partition(".")[0] in neighbours]:
        del sys.modules[known]  # from before an edit, or another folder's
    module = sys.modules[f"own_{path.stem}"] = types.ModuleType(f"own_{path.stem}")  # dataclasses look it up there
    module.__file__ = str(path)
    folders = [str(path.parent)] if neighbours else []
    sys.path[:0] = folders
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # a quick edit would pass for no change
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    finally:
        sys.dont_write_bytecode = writes_none
        for folder in folders:  # it stays for imports inside functions, where it can shadow nothing
            sys.path.remove(folder)
            sys.path.append(folder)
    return module


def _file(label: str) -> Path:
    return Path(label.rpartition(":")[0])


def _home(file: Path, recipe: Recipe) -> Path:
    """Where the files of this one's folder lie in a run."""
    folders = list(dict.fromkeys(_file(label).parent for label in recipe.own_code))
    return Path(runfolder.CODE, str(folders.index(file.parent)))


def _modules(main: Path) -> list[Path]:
    """The file, and the modules and packages beside it that it imports, however indirectly."""
    found = [main]
    for file in found:
        for name in sorted(imported_by(file)):
            place = main.with_name(name)
            has_init = (place / "__init__.py").exists()
            is_package = has_init or (place.is_dir() and name not in metadata.packages_distributions())
            files = _visible(place if is_package else main.with_name(f"{name}.py"), main.parent)
            found += [each for each in files if each.suffix == ".py" and each not in found]
    return found


def _with_neighbours(main: Path) -> Iterator[Path]:
    modules = _modules(main)
    yield from modules
    if not any(b"__file__" in module.read_bytes() for module in modules):  # then it cannot know what lies beside it
        return
    for module in modules:
        strings = {node.value for node in ast.walk(ast.parse(module.read_bytes())) if isinstance(node, ast.Constant)}
        names = {named[1] for text in strings if isinstance(text, str) and (named := _NAME_IN_A_STRING.fullmatch(text))}
        for name in sorted(name.replace("**", "*") for name in names):
            for folder in dict.fromkeys([main.parent, module.parent]):
                for place in sorted(folder.glob(name)):
                    yield from _visible(place, main.parent)


def _visible(place: Path, root: Path) -> Iterator[Path]:
    """The files at or under a place. None is hidden, a link out of the folder or part of a run."""
    real, root = place.resolve(), root.resolve()
    if not real.is_relative_to(root) or (place.is_symlink() and place.is_dir()):
        return
    if any(name.startswith((".", "__pycache__")) for name in (place.name, *real.relative_to(root).parts)):
        return
    if place.is_file():
        yield place
    elif place.is_dir() and not (place / runfolder.RUN).exists():
        for child in sorted(place.iterdir()):
            yield from _visible(child, root)
