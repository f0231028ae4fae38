"""What the files of a run are called, and what a run itself is called."""

import hashlib
import re
import secrets
from pathlib import Path

FORMAT = 1
RUN = "run.json"

# The run's own copies of its inputs
PROBLEMS = "problems.jsonl"
EVAL_PROBLEMS = "eval_problems.jsonl"
REWARD = "reward.py"  # the user's code, if it is one reward file
CODE = "code"  # and otherwise
INIT = "init-adapter"
MODEL = "model"  # a model that is a folder of the user's

# Records
METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts.jsonl"
EVAL = "eval.jsonl"
EVAL_ROLLOUTS = "eval_rollouts.jsonl"
SYNC = "sync.jsonl"
# Written all the time, so on Jobs they are kept off the mount. Patterns, for `glob`.
_LOGS = ("logs/trainer.log", "logs/proxy.log", "logs/stacks.log")
LIVE_RECORDS = (METRICS, ROLLOUTS, SYNC, "routing.jsonl", "replicas.jsonl", *_LOGS)
RECORDS = (*LIVE_RECORDS, EVAL, EVAL_ROLLOUTS)

# Adapters
FINAL = "final-adapter"
BEST = "best-adapter"
WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = ("adapter_config.json", WEIGHTS)
CARD = "README.md"
STEP = ".step"  # in best-adapter: which step it is of
MANIFEST = "complete.json"
DIGESTS = ".digests.json"

SET_ASIDE = "set-aside"  # what was in the way, and may hold something of the user's
STAGING = ".preparing"  # there while the first files are written
SNAPSHOTS = ".eval"  # adapters that wait to be scored

_LONGEST_LABEL = 60
_ID_SUFFIX = re.compile(r"-[0-9a-f]{6}$")
_LONGEST_STEM = _LONGEST_LABEL - len("-123abc")


def ended_at(step: int) -> str:
    """The folder that keeps the results of a finished run which then went on."""
    return f"ended-at-{step}"


def label_of(folder: str | Path) -> str:
    """The folder's name, in the characters that a Job's label and a path in a bucket allow."""
    name = Path(folder).resolve().name
    safe = re.sub(r"[^A-Za-z0-9_-]", "-", name)[:_LONGEST_LABEL]
    if safe == name:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"{safe[:_LONGEST_STEM]}-{digest}"


def stem_of(folder: str | Path) -> str:
    """How the id of a run that began in this folder starts."""
    return label_of(folder)[:_LONGEST_STEM]


def new_id(folder: Path) -> str:
    """Such as `seed0-3fa9c1`: people recognise the first part, and the second tells namesakes apart."""
    return f"{stem_of(folder)}-{secrets.token_hex(3)}"


def is_named(run_id: str, name: str | Path) -> bool:
    """Whether `name` is this id, or the name of the folder that its run began in."""
    return run_id == label_of(name) or _ID_SUFFIX.sub("", run_id) == stem_of(name)
