"""The files of a run, and the rules that tell a finished folder from a half-written one. See docs/run-folder.md."""

import json
import re
from pathlib import Path
from typing import Any

from .errors import InputError

FORMAT = 1
RUN = "run.json"
PROBLEMS = "problems.jsonl"
REWARD = "reward.py"
METRICS = "metrics.jsonl"
MODEL = "model"  # a copy of a model that is not on the Hub, made for Jobs
FINAL = "final-adapter"
MANIFEST = "complete.json"


def write_text(path: Path, text: str) -> None:
    """Write by rename, so that a kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.tmp")
    staged.write_text(text)
    staged.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_run(folder: Path) -> dict[str, Any]:
    try:
        run = json.loads((folder / RUN).read_text())
        version = run["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a run folder: its {RUN} cannot be read ({error}).") from None
    if version != FORMAT:
        raise InputError(f"{folder} has format {version}, and this release reads format {FORMAT}. Upgrade lorasync.")
    return run


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file that may still be growing: a last line with no line break is left out."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{path} holds a line that is not JSON: {error}") from None


def seal(folder: Path) -> None:
    """List every file with its size. A bucket may show files in any order, so a bare marker would prove nothing."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and MANIFEST not in path.name]
    write_json(folder / MANIFEST, {path.relative_to(folder).as_posix(): path.stat().st_size for path in files})


def is_complete(folder: Path) -> bool:
    try:
        return all(
            (folder / n).stat().st_size == size for n, size in json.loads((folder / MANIFEST).read_text()).items()
        )
    except (OSError, ValueError):
        return False


def last_checkpoint(folder: Path) -> Path | None:
    steps = [int(match[1]) for path in folder.glob("*") if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))]
    return next(filter(is_complete, (folder / f"checkpoint-{step}" for step in sorted(steps, reverse=True))), None)
