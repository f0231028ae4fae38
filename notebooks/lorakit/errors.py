"""The errors the command line shows without a traceback."""

import signal


def ending(code: int) -> str:
    """How a process ended, from its exit code."""
    return f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


class InputError(ValueError):
    """A recipe, data set or folder cannot be used. Raised before anything starts."""


class RunError(RuntimeError):
    """A process of a run failed. The message ends with its log."""


class RewardError(RunError):
    """A reward raised, or returned what cannot be trained on. The message names the reward and the problem."""


class Stopped(RunError):
    """A run on this machine was ended by `stop`."""
