"""Keeps vLLM replicas on a trainer's newest LoRA adapter, behind one address. README.md has a reading order.

Copyright the lorasync authors. Licensed under the Apache License 2.0: keep the file LICENSE with any copy.
"""

import sys

from .moved import MovedModules

__version__ = "0.3.0"

_moved = MovedModules(__name__)
sys.meta_path.insert(0, _moved)  # first, or Python would load a moved package's files again under their old names
__getattr__ = _moved._attribute
