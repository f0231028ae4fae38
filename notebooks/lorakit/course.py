"""What the notebooks share: claims, exercise checks, progress and new folders."""

import asyncio
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from IPython import get_ipython
from IPython.display import display

from .errors import InputError, RunError
from .exercises import case, check, verdict
from .imports import whole_imports

__all__ = [
    "ROOT",
    "case",
    "check",
    "claim",
    "new_folder",
    "out_folder",
    "progress",
    "require",
    "require_finished",
    "verdict",
]

ROOT = Path(__file__).resolve().parents[2]  # the checkout, whichever folder the notebook is run from
INTERRUPTED = "You interrupted this cell. Run it again before the cells below it."

for _error in (InputError, RunError):  # their messages say it all, and IPython shows this in place of a traceback
    _error._render_traceback_ = lambda error: [str(error)]  # type: ignore[union-attr]


def require(holds: Any, otherwise: str) -> None:
    """Check what a reader has typed, and stop the cell with one sentence if it cannot be used."""
    if not holds:
        raise InputError(otherwise)


def require_finished(name: str, cell: str) -> None:
    """Stop with one sentence unless an earlier cell has run to its end, and so given the variable `name` a value."""
    require(get_ipython().user_ns.get(name) is not None, f"Let {cell} finish first.")


def out_folder(chosen: str | Path, default: str) -> Path:
    """Where a notebook writes: its parameter OUT_DIR or, if that is empty, `default` in the checkout."""
    folder = Path(str(chosen)).expanduser().resolve() if chosen else ROOT / default
    require(not folder.is_file(), f"OUT_DIR must be a folder, and {folder} is a file.")
    return folder


def claim(holds: Any, that: str) -> None:
    """Check something that the text says. `that` completes "The text says that ...".

    If it does not hold, one sentence follows the cell's output, and the notebook goes on.
    With LORASYNC_STRICT_CLAIMS=1 in the environment it is an error, which fails a batch run.
    """
    if holds:
        return
    sentence = f"The text says that {that}, but this time that is not so."
    if os.environ.get("LORASYNC_STRICT_CLAIMS") == "1":
        raise AssertionError(sentence)
    shell = get_ipython()

    def say(_: Any) -> None:
        shell.events.unregister("post_run_cell", say)
        forms = {"text/plain": sentence, "text/markdown": f"> **{sentence}**"}
        display(forms, raw=True, metadata={"broken_claim": True})

    shell.events.register("post_run_cell", say)


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Show one line that counts the seconds. Yields a function that adds a detail.

    An interrupt in the block is shown as one sentence, in place of a traceback.
    """
    started, over, detail = time.monotonic(), threading.Event(), ""

    def text(state: str) -> dict[str, str]:
        seconds = time.monotonic() - started
        return {"text/plain": f"{doing}: {state} {seconds:.0f} s{detail}"}

    def tell(news: str) -> None:
        nonlocal detail
        detail = f" ({news})"

    def tick() -> None:
        while not over.wait(1):
            line.update(text("running for"), raw=True)

    line = display(text("running for"), raw=True, display_id=True)
    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    ending = "stopped after"
    try:
        with whole_imports():
            yield tell
        ending = "done in"
    except (KeyboardInterrupt, asyncio.CancelledError) as interrupt:  # a cell that awaits gets the second
        interrupt._render_traceback_ = lambda: [INTERRUPTED]  # type: ignore[union-attr]
        raise
    finally:
        over.set()
        clock.join()
        line.update(text(ending), raw=True)


def new_folder(parent: Path, name: str) -> Path:
    """A path not yet in use, such as `run-2`, so that a repeated cell loses nothing."""
    paths = (parent / f"{name}-{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
