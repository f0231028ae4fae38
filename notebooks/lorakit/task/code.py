"""The user's own Python: loading it, and explaining its errors."""

import functools
import sys
import traceback
import types
from pathlib import Path
from typing import Any, NamedTuple

from ..recipe import Recipe
from .own_files import modules_of


class Code(NamedTuple):
    """`label` is FILE.py:NAME as the recipe has it, and `path` the file to run: that one, or a run's copy."""

    label: str
    path: str

    @classmethod
    def of(cls, label: str, recipe: Recipe) -> "Code":
        return cls(label, str(recipe.code_file(label)))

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


def load(path: str, name: str) -> Any:
    """Rewards and tools of one file share its module, until that file or one that it imports is edited."""
    files = modules_of(Path(path))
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
