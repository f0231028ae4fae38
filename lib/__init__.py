"""Async GRPO with rank-1 LoRA across separate machines."""

import sys

from .moved import MovedModules

sys.meta_path.append(MovedModules(__name__))
