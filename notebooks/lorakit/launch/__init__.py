"""Plans, and the backends that start them."""

from ..recipe import Recipe, load_recipe
from .api import doctor, download, logs, run, status, stop
from .eval_command import evaluate_run
from .export_command import export
from .filter_command import filter_problems
from .fleet import replicas
from .local import start
from .planning import describe, plan
from .try_command import try_recipe

__all__ = [
    "Recipe",
    "describe",
    "doctor",
    "download",
    "evaluate_run",
    "export",
    "filter_problems",
    "load_recipe",
    "logs",
    "plan",
    "replicas",
    "run",
    "start",
    "status",
    "stop",
    "try_recipe",
]
