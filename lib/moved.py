"""Keeps the import paths of release 0.1 working. Each old name gives the very module that has the new one."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "launch.presets": "presets",
    "launch.recipe": "recipe",
    "train.data": "task.data",
    "train.evaluate": "task.evaluate",
    "train.grader": "task.grader",
    "train.reward": "task.reward",
    "train.tables": "task.tables",
    "train.user_reward": "task.user_reward",
}


class MovedModules:
    """A finder and loader for `sys.meta_path`. Nothing is imported until an old name is asked for."""

    def __init__(self, package: str) -> None:
        self._new_names = {f"{package}.{old}": f"{package}.{new}" for old, new in MOVED.items()}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._new_names else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever `sys.modules` holds once this has run.
        sys.modules[module.__name__] = importlib.import_module(self._new_names[module.__name__])
