"""The files of a run, and the rules that tell a finished folder from a half-written one. See docs/run-folder.md."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .errors import InputError

FORMAT = 1
RUN = "run.json"
PROBLEMS = "problems.jsonl"
EVAL_PROBLEMS = "eval_problems.jsonl"
REWARD = "reward.py"  # the user's code, if it is one reward file
CODE = "code"  # and otherwise
INIT = "init-adapter"
METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts.jsonl"
EVAL = "eval.jsonl"
EVAL_ROLLOUTS = "eval_rollouts.jsonl"
MODEL = "model"  # a copy of a model that is not on the Hub, made for Jobs
FINAL = "final-adapter"
BEST = "best-adapter"
STAGING = ".preparing"  # there while the first files are written
MANIFEST = "complete.json"
INPUTS = (PROBLEMS, EVAL_PROBLEMS, REWARD, CODE, INIT)  # what is prepared before a run starts, besides run.json


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path in an error that names none, as a full disk's does not."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def write_text(path: Path, text: str) -> None:
    """Write by rename, so that a kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.tmp")
    with writing(path):
        staged.write_text(text, encoding="utf-8")
    staged.replace(path)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def append_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(as_lines(rows))


def as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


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


def read_rows(path: Path, *, skip_broken: bool = False) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file that may still be growing: a last line with no line break is left out.

    With `skip_broken`, so is any line that is not JSON. A full disk leaves such lines in a record.
    """
    return list(each_row(path, skip_broken=skip_broken))


def each_row(path: Path, *, skip_broken: bool = False) -> Iterator[dict[str, Any]]:
    """`read_rows` for a file that is too large to hold."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") or not line.strip():
                continue
            try:
                yield json.loads(line)
            except ValueError as error:
                if not skip_broken:
                    raise InputError(f"{path} holds a line that is not JSON: {error}") from None


def seal(folder: Path) -> None:
    """List every file with its size. A bucket may show files in any order, so a bare marker would prove nothing."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and MANIFEST not in path.name]
    write_json(folder / MANIFEST, {path.relative_to(folder).as_posix(): path.stat().st_size for path in files})


def is_complete(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / MANIFEST).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def final_step(run: Mapping[str, Any]) -> int:
    """The step of the final adapter, if there is one. `steps` may have been raised since it was made."""
    return run.get("final_step", run["recipe"]["steps"])


def is_finished(folder: Path) -> bool:
    if not is_complete(folder / FINAL):
        return False
    run = read_run(folder)
    return final_step(run) == run["recipe"]["steps"]


def checkpoints(folder: Path) -> list[Path]:
    """The complete ones, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(is_complete, found), key=step_of)


def last_checkpoint(folder: Path) -> Path | None:
    return next(reversed(checkpoints(folder)), None)


def step_of(checkpoint: Path | None) -> int:
    return int(checkpoint.name.rpartition("-")[2]) if checkpoint else 0
