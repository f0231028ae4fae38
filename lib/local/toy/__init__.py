"""The toy task: three-digit sums, and a tiny model that learned them from careless worked examples.

`python -m lorasync.local.toy --out DIR` remakes the files.
"""

from pathlib import Path

FILES = Path(__file__).parent / "files"
MODEL = FILES / "model"
TRAIN = FILES / "train.jsonl"
HELD_OUT = FILES / "held_out.jsonl"
