"""Keeps vLLM replicas on a trainer's newest LoRA adapter, behind one address. README.md has a reading order.

Copyright the lorasync authors. Licensed under the Apache License 2.0: keep the file LICENSE with any copy.
"""

__version__ = "0.4.0"
