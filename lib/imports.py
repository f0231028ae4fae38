"""Importing torch and transformers makes millions of objects that live as long as the process."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For a program's imports: the collector skips what is made here, now and later.

    Searching those objects for garbage takes a fifth of the import's time, and again at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
