"""What the trainer's processes tell the user. The launcher picks these lines out of their log."""

import logging
import re
import sys

from .errors import printable

PACKAGE = __name__.rpartition(".")[0]
SYNC_ENABLED = "Adapter-only vLLM sync enabled"  # and from here on, metrics.jsonl is this attempt's
_NOTE = re.compile(r"lorasync (INFO|WARNING|ERROR|CRITICAL) \| (.*)")


class _Marked(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = printable(record.getMessage()).splitlines()
        return "\n".join(f"lorasync {record.levelname} | {line}" for line in lines)


def write_to_log() -> None:
    """Mark each line that this package logs in this process as a note."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Marked())
    logger = logging.getLogger(PACKAGE)
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def read(line: str) -> tuple[str, str]:
    """A line's level and text. The level is empty if the line is no note."""
    found = _NOTE.search(line)  # it may follow another process's unfinished line
    return (found[1], found[2]) if found else ("", line)
