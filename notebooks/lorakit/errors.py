"""The errors the command line shows without a traceback, and the wording that they share."""

import re
import signal
from collections.abc import Sequence

LOG_LINES_SHOWN = 30
# Control characters, halves of characters, and those that break or reorder a line
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def ending(code: int) -> str:
    """How a process ended, from its exit code."""
    return f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def quoted(heading: str, log: Sequence[str]) -> str:
    """The end of a log, under a line that says whose it is."""
    return "\n".join([heading, *(f"  | {line}" for line in log[-LOG_LINES_SHOWN:])])


def printable(text: str) -> str:
    """With control characters spelt out, so that what a model or a tool wrote cannot steer a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class InputError(ValueError):
    """A recipe, data set or folder cannot be used. Raised before anything starts."""


class RunError(RuntimeError):
    """A process of a run failed. The message ends with its log."""


class RewardError(RunError):
    """A reward raised, or returned what cannot be trained on. The message names the reward and the problem."""


class Stopped(RunError):
    """A run on this machine was ended by `stop`."""
