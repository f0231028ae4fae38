"""What the trainer's processes tell their launcher: one JSON line for each event, in a file that the launcher names.

Whatever this package logs in such a process is an event too, and stays in the process's own log.
"""

import json
import logging
import os
from typing import Literal, NamedTuple

from .errors import printable

FILE_ENV = "LORASYNC_EVENTS"

Kind = Literal[
    "note",
    "warning",
    "error",  # why the run ends, in words that need no traceback
    "crash",  # an exception that nobody expected
    "training",  # the trainer is ready, and from here on metrics.jsonl is this attempt's
    "evaluating",  # the last step is done and an evaluation is not, so the silence is no hang
]
_KINDS: dict[int, Kind] = {logging.WARNING: "warning", logging.ERROR: "error", logging.CRITICAL: "crash"}
_log = logging.getLogger("lorakit")


class Event(NamedTuple):
    """One line of the file."""

    event: Kind
    message: str


def tell(event: Kind, message: str) -> None:
    _log.info("%s", message, extra={"event": event})


def send_to_launcher() -> None:
    """Call it once in each of the trainer's processes."""
    _log.handlers = [_Sender()]
    _log.propagate = False
    _log.setLevel(logging.INFO)


def read(line: str) -> Event:
    return Event(**json.loads(line))


class _Sender(logging.StreamHandler):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname} {printable(record.getMessage())}"

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if path := os.environ.get(FILE_ENV):
            kind = getattr(record, "event", None) or _KINDS.get(record.levelno, "note")
            event = Event(kind, printable(record.getMessage()))
            with open(path, "ab", buffering=0) as file:  # one write, so that several processes' lines do not mix
                file.write(json.dumps(event._asdict()).encode() + b"\n")
