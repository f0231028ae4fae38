"""The toy task: three-digit sums, and a tiny model that learned them from careless worked examples.

`python -m lorakit.local.toy --out DIR` remakes the files. The second toy, which has a tool, is in `products.py`.
"""

from pathlib import Path

FILES = Path(__file__).parent / "files"
MODEL = FILES / "model"
TRAIN = FILES / "train.jsonl"
HELD_OUT = FILES / "held_out.jsonl"

# By the name that a recipe gives them
FOLDERS = {"toy": FILES, "toy-tools": FILES.with_name("tool_files")}
FOLDERS["toy-stories"] = FILES.with_name("story_files")  # problems only, for a pretrained model
TOOLS = {"toy-tools": f"{FILES.with_name('calculator.py')}:multiply"}


def file_for(name: str, file: Path) -> str:
    """The named toy's counterpart of one of the paths above. Any other name stays as it is."""
    return str(FOLDERS[name] / file.name) if name in FOLDERS else name
