"""Imports the user's Python files, under names by which a child process can import them too."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_INSTALLED = ("site-packages", "dist-packages")
_LINES_SHOWN = 5
# Stands in for a file whose own name may be taken, as `code.py` is, or be another folder's too.
_ALIAS = """__file__ = {path!r}
with open(__file__, "rb") as __source:
    exec(compile(__source.read(), __file__, "exec"))
"""


class Source(NamedTuple):
    """`label` is FILE.py:NAME as the user wrote it, and `path` the file to run: that one, or a run's copy."""

    label: str
    path: str

    @property
    def name(self) -> str:
        return self.label.rpartition(":")[2]

    def explain(self, error: BaseException) -> str:
        """The exception, after the last few of the user's own lines that led to it."""
        copy, original = Path(self.path), Path(self.label.rpartition(":")[0])
        lines = []
        for frame in traceback.extract_tb(error.__traceback__):
            file = Path(frame.filename)
            if file == copy:
                shown = original
            elif _is_a_helper(file, copy):
                shown = original.parent / file.relative_to(copy.parent)
            else:
                continue
            lines.append(f'  File "{shown}", line {frame.lineno}, in {frame.name}\n    {frame.line}\n')
        return "".join([*lines[-_LINES_SHOWN:], *traceback.format_exception_only(error)]).rstrip()


def _is_a_helper(file: Path, main: Path) -> bool:
    """An environment, or this kit, may lie in the user's folder too."""
    is_ours = file.parent == Path(__file__).parent
    return file.is_relative_to(main.parent) and not is_ours and not installed_name(file)


def installed_name(file: Path) -> str:
    """The module's name, if the file is part of an installed package.

    That need not be on this machine.
    """
    places = [place for place, part in enumerate(file.parts) if part in _INSTALLED]
    return _dotted(Path(*file.parts[places[-1] + 1 :])) if places else ""


def import_root(file: Path) -> Path:
    """The folder that the file's imports start from: its own, or the one that holds its package."""
    root = file.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    return root


def _dotted(file: Path) -> str:
    return ".".join(file.with_suffix("").parts).removesuffix(".__init__")


class Loader:
    """Runs each file once, so its rewards and tools share their module. It changes `sys.path` for good.

    A process that `multiprocessing` spawns gets that path, and imports the module of its function
    by name. So a lone file gets an alias in `scratch`, which must last as long as this process.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._modules: dict[Path, ModuleType] = {}
        sys.dont_write_bytecode = True  # with a cached file, a quick edit would pass for no change
        sys.path.append(str(scratch))
        installed = (place for place, entry in enumerate(sys.path) if entry.endswith(_INSTALLED))
        self._after_the_standard_library = next(installed, len(sys.path))

    def load(self, source: Source) -> Any:
        file = Path(source.path)
        if file not in self._modules:
            self._modules[file] = self._import(file)
        if not hasattr(self._modules[file], source.name):
            raise LookupError(f"the file defines no function {source.name}")
        return getattr(self._modules[file], source.name)

    def _import(self, file: Path) -> ModuleType:
        if name := installed_name(file):
            return importlib.import_module(name)
        root = import_root(file)
        name = self._alias(file) if root == file.parent else _dotted(file.relative_to(root))
        self._forget_other_folders_modules(root)
        importlib.invalidate_caches()
        # After the standard library, or a file such as `code.py` would hide that module from every
        # other package.
        place = self._after_the_standard_library
        # A file in a package may still import its neighbours by their bare names, as a script does.
        sys.path[place:place] = map(str, dict.fromkeys([root, file.parent]))
        return importlib.import_module(name)

    def _alias(self, file: Path) -> str:
        name = f"users_file_{len(self._modules)}"
        (self._scratch / f"{name}.py").write_text(_ALIAS.format(path=str(file)), encoding="utf-8")
        return name

    def _forget_other_folders_modules(self, root: Path) -> None:
        """Two folders may each have a helpers.py."""
        others = set(map(import_root, self._modules)) - {root}
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            file = Path(getattr(module, "__file__", None) or "")
            came_from = [file == other / f"{top}.py" or other / top in file.parents for other in others]
            is_here_too = (root / f"{top}.py").exists() or (root / top).is_dir()
            if any(came_from) and is_here_too:
                del sys.modules[name]
