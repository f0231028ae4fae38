"""Async GRPO with rank-1 LoRA across separate machines."""

import sys

from .moved import MovedModules

__version__ = "0.2.0"

sys.meta_path.append(MovedModules(__name__))
