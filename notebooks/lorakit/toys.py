"""Where the toys' files are, by the names that a recipe gives them. local/toy/ has the programs that make them."""

from pathlib import Path

_HOME = Path(__file__).parent / "local" / "toy"

FILES = _HOME / "files"
MODEL = FILES / "model"
TRAIN = FILES / "train.jsonl"
HELD_OUT = FILES / "held_out.jsonl"

FOLDERS = {
    "toy": FILES,
    "toy-tools": _HOME / "tool_files",
    "toy-stories": _HOME / "story_files",  # problems only, for a pretrained model
}
TOOLS = {"toy-tools": f"{_HOME / 'calculator.py'}:multiply"}


def file_for(name: str, file: Path) -> str:
    """The named toy's counterpart of one of the paths above. Any other name stays as it is."""
    return str(FOLDERS[name] / file.name) if name in FOLDERS else name
