"""Keeps vLLM replicas on a trainer's newest LoRA adapter, behind one address. Start at README.md.

Copyright the lorasync authors. Apache License 2.0: keep the file LICENSE with any copy.
"""

__version__ = "0.4.0"
