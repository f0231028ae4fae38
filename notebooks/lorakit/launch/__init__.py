"""Plans, and the backends that start them."""

from .. import presets, recipe  # noqa: F401 (release 0.1 had them here)
from ..recipe import Recipe, load_recipe
from . import task
from ._trying import try_recipe
from .api import doctor, download, logs, run, status, stop
from .fleet import replicas
from .local import start
from .planning import describe, plan
from .scoring import evaluate_run, filter_problems, try_in_this_process

vars(task).update(filter_problems=filter_problems, try_in_this_process=try_in_this_process)  # as in release 0.2

__all__ = [
    "Recipe",
    "describe",
    "doctor",
    "download",
    "evaluate_run",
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
