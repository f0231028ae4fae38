"""Keeps the import paths of earlier releases working. Each old name gives the very module that has the new one."""

import sys
from importlib import import_module, util
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

_KIT = "lorakit"
_NEEDS_THE_KIT = f"needs the package {_KIT}: install the whole project, with `pip install .` in its top folder."
_IN_THE_KIT = {"analysis", "launch", "local", "task", "train"}
_IN_THE_KIT |= {"errors", "imports", "notes", "presets", "recipe", "runfolder", "trl_fields"}
MOVED = {
    "launch.presets": "presets",
    "launch.recipe": "recipe",
    "train.background": "background",
    **{f"train.{name}": f"task.{name}" for name in ("data", "evaluate", "grader", "reward", "tables", "user_reward")},
}


class MovedModules:
    """A finder and loader for `sys.meta_path`. Nothing is imported until an old name is asked for."""

    def __init__(self, package: str) -> None:
        self.lorasync_package = package  # the kit finds renamed copies by this field

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        new = self._new_name(name)
        if new is None:
            return None
        if new.startswith(f"{_KIT}.") and not util.find_spec(_KIT):
            raise ImportError(f"{name} {_NEEDS_THE_KIT}")
        found = util.find_spec(new)
        return found and ModuleSpec(name, self, origin=found.origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever `sys.modules` holds once this has run.
        sys.modules[module.__name__] = import_module(str(self._new_name(module.__name__)))

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        program = f"import runpy; runpy.run_module({self._new_name(name)!r}, run_name='__main__', alter_sys=True)"
        return compile(program, name, "exec")

    def _attribute(self, name: str) -> ModuleType:
        """`lorasync.recipe` was there after any import that needed it."""
        if name not in _IN_THE_KIT:
            raise AttributeError(f"module {self.lorasync_package!r} has no attribute {name!r}")
        return import_module(f"{self.lorasync_package}.{name}")

    def _new_name(self, name: str) -> str | None:
        if name.startswith(f"{self.lorasync_package}."):
            old = name.removeprefix(f"{self.lorasync_package}.")
        elif name.startswith(f"{_KIT}.") and name.removeprefix(f"{_KIT}.") in MOVED:
            old = name.removeprefix(f"{_KIT}.")  # `from lorasync.train import reward` asks under the kit's name
        else:
            return None
        new = MOVED.get(old, old)
        home = _KIT if new.partition(".")[0] in _IN_THE_KIT else self.lorasync_package
        return None if f"{home}.{new}" == name else f"{home}.{new}"
