"""The errors the command line shows without a traceback."""


class InputError(ValueError):
    """A recipe, data set or folder cannot be used. Raised before anything starts."""


class RunError(RuntimeError):
    """A process of a run failed. The message ends with its log."""
