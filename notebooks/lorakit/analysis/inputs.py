"""Whether runs were made from the same data, code and model. Runs get moved, so contents decide."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from .. import runfolder
from ..task.data import ASK_FOR_BOX
from .runs import Run

# What a run's folder tells of one input, surest first: its own `copy`, the `digest` in run.json, or
# only the `name` in the recipe.
Fingerprint = dict[str, Any]


def versions(runs: Sequence[Run], key: str) -> list[int | None]:
    """For each run, a number that it shares with those whose `key` has the same contents.

    `key` is one of FINGERPRINTS. A bare log has None.
    """
    seen: list[Fingerprint] = []
    numbers: list[int | None] = []
    for run in runs:
        if not run.recipe:
            numbers.append(None)
            continue
        own = FINGERPRINTS[key](run)
        matches = [number for number, other in enumerate(seen) if _same(own, other)]
        if not matches:
            seen.append(own)
        numbers.append(matches[0] if matches else len(seen) - 1)
    return numbers


def _same(one: Fingerprint, other: Fingerprint) -> bool:
    for source in one:
        if one[source] is not None and other[source] is not None:
            return bool(one[source] == other[source])
    return False


def _training_problems(run: Run) -> Fingerprint:
    # Each seed shuffles them, so their order does not count.
    copy = sum(int.from_bytes(digest) for digest in _each_problem(run, runfolder.PROBLEMS))
    return _problems(run, copy or None, "")


def _held_out_problems(run: Run) -> Fingerprint:
    # Scores are paired by position, so their order counts.
    copy = b"".join(_each_problem(run, runfolder.EVAL_PROBLEMS))
    return _problems(run, copy or None, "eval_")


def _problems(run: Run, copy: object, prefix: str) -> Fingerprint:
    keys = (f"{prefix}split", f"{prefix}subset", "prompt_column", "answer_column")
    part = [run.recipe.get(key) or "" for key in keys]
    digest = _recorded(run, f"{prefix}dataset")
    name = run.recipe.get(f"{prefix}dataset", "")
    return {"copy": copy, "digest": digest and [digest, part], "name": [name, part]}


def _each_problem(run: Run, file: str) -> Iterable[bytes]:
    """A digest of each problem, without the recipe's own words: another system_prompt asks the same problem."""
    system = {"role": "system", "content": run.recipe.get("system_prompt")}
    suffix = run.recipe.get("prompt_suffix") or ASK_FOR_BOX
    for problem in run.rows(file):
        messages = [message for message in problem["prompt"] if message != system]
        problem["prompt"] = [message | {"content": message["content"].removesuffix(suffix)} for message in messages]
        yield hashlib.sha256(json.dumps(problem, sort_keys=True).encode()).digest()


def _reward(run: Run) -> Fingerprint:
    rewards = _listed(run, "reward")
    sources = rewards + _listed(run, "environment")
    weights = run.recipe.get("reward_weights") or [1.0] * len(rewards)
    terms = [[source.rpartition(":")[2] for source in sources], weights]
    if not _file_names(sources):  # all are built in
        return {"copy": terms, "digest": terms, "name": terms}
    only_tools = _file_names(_listed(run, "tools")) - _file_names(sources)
    copy = _contents(file for file in _code(run) if file.name not in only_tools)
    digest = _recorded(run, "reward")
    return {"copy": copy and [terms, copy], "digest": digest and [terms, digest], "name": [sources, weights]}


def _tools(run: Run) -> Fingerprint:
    tools = _listed(run, "tools")
    return {"copy": _contents(_code(run)) if _file_names(tools) else None, "name": tools}


def _model(run: Run) -> Fingerprint:
    return {"digest": _recorded(run, "model"), "name": run.recipe.get("model")}


def _first_adapter(run: Run) -> Fingerprint:
    weights = run.folder.glob(f"{runfolder.INIT}/*.safetensors") if run.folder else ()
    return {"copy": _contents(weights), "name": run.recipe.get("init_adapter", "")}


def _recorded(run: Run, key: str) -> str | None:
    return run.about.get("inputs", {}).get(key)


def _listed(run: Run, key: str) -> list[str]:
    sources = run.recipe.get(key) or []
    return [sources] if isinstance(sources, str) else sources


def _file_names(sources: list[str]) -> set[str]:
    """Of those that are FILE.py:NAME."""
    return {Path(source.rpartition(":")[0]).name for source in sources if ".py:" in source}


def _code(run: Run) -> list[Path]:
    if not run.folder:
        return []
    paths = [run.folder / runfolder.REWARD, *run.folder.glob(f"{runfolder.CODE}/**/[!.]*")]
    return [path for path in paths if path.is_file() and path.suffix != ".pyc"]


def _contents(files: Iterable[Path]) -> list[bytes] | None:
    return sorted(hashlib.sha256(file.read_bytes()).digest() for file in files) or None


FINGERPRINTS: dict[str, Callable[[Run], Fingerprint]] = {
    "dataset": _training_problems,
    "eval_dataset": _held_out_problems,
    "reward": _reward,
    "tools": _tools,
    "model": _model,
    "init_adapter": _first_adapter,
}
