"""The toy task: three-digit sums, and a tiny model that learned them from careless worked examples.

`python -m lorakit.local.toy --out DIR` remakes the files. The second toy, which has a tool, is in `products.py`.
"""

from ...toys import FILES, FOLDERS, HELD_OUT, MODEL, TRAIN

__all__ = ["FILES", "FOLDERS", "HELD_OUT", "MODEL", "TRAIN"]
