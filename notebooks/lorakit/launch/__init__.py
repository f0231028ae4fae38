"""Plans, and the backends that start them."""

from ..recipe import Recipe, load_recipe
from .api import doctor, download, logs, run, status, stop
from .eval_command import evaluate_run
from .filter_command import filter_problems
from .fleet import replicas
from .local import start
from .planning import describe, plan
from .try_command import try_recipe

__all__ = ["Recipe", "describe", "load_recipe", "plan"]
__all__ += ["doctor", "download", "logs", "replicas", "run", "start", "status", "stop"]
__all__ += ["evaluate_run", "filter_problems", "try_recipe"]  # these sample in this process
