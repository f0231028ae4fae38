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

__all__ = ["Recipe", "describe", "load_recipe", "plan"]
__all__ += ["doctor", "download", "logs", "replicas", "run", "start", "status", "stop"]
__all__ += ["evaluate_run", "filter_problems", "try_recipe"]  # these sample in this process
