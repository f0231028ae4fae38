"""Goes once the trainer imports `held_out`."""

from .held_out import Evaluator as Evaluator
from .held_out import snapshot_folder as snapshot_folder
