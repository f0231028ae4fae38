"""Whether runs were made from the same data, code and model. Runs get moved, so contents decide."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from .. import runfolder
from ..task.data import ASK_FOR_BOX
from .runs import Run

# What a run's folder tells of one input, surest first: its own `copy`, a `digest` in run.json, or only
# the `name` in the recipe. None is what the folder lacks.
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
    digest = run.about.get("inputs", {}).get(f"{prefix}dataset")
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
        return {"digest": terms, "name": terms}
    only_tools = _file_names(_listed(run, "tools")) - _file_names(sources)
    code = _digests(run, runfolder.REWARD, runfolder.CODE, but=only_tools)
    return {"digest": code and [terms, code], "name": [sources, weights]}


def _tools(run: Run) -> Fingerprint:
    tools = _listed(run, "tools")
    return {"digest": _digests(run, runfolder.CODE) if _file_names(tools) else None, "name": tools}


def _model(run: Run) -> Fingerprint:
    digest = run.about.get("model_revision") or _digests(run, runfolder.MODEL)
    return {"digest": digest, "name": run.recipe.get("model")}


def _first_adapter(run: Run) -> Fingerprint:
    return {"digest": _digests(run, runfolder.INIT), "name": run.recipe.get("init_adapter", "")}


def _digests(run: Run, *places: str, but: Collection[str] = ()) -> list[str] | None:
    """Of the files that were copied to these places in the run, whatever their names, but for those named."""
    copies = {Path(name): digest for name, digest in run.about.get("inputs", {}).items()}
    found = [digest for path, digest in copies.items() if path.parts[0] in places and path.name not in but]
    return sorted(found) or None


def _listed(run: Run, key: str) -> list[str]:
    sources = run.recipe.get(key) or []
    return [sources] if isinstance(sources, str) else sources


def _file_names(sources: list[str]) -> set[str]:
    """Of those that are FILE.py:NAME."""
    return {Path(source.rpartition(":")[0]).name for source in sources if ".py:" in source}


FINGERPRINTS: dict[str, Callable[[Run], Fingerprint]] = {
    "dataset": _training_problems,
    "eval_dataset": _held_out_problems,
    "reward": _reward,
    "tools": _tools,
    "model": _model,
    "init_adapter": _first_adapter,
}
