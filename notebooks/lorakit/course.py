"""What the notebooks share: claims, exercise checks, progress and new folders."""

import contextlib
import copy
import dis
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from IPython import get_ipython
from IPython.display import display

from .errors import InputError, RunError
from .imports import whole_imports

ROOT = Path(__file__).resolve().parents[2]  # the checkout, whichever folder the notebook is run from
_STEPS_OF_A_BLANK = {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE"}  # a function with no lines yet

for _error in (InputError, RunError):  # their messages say it all, and IPython shows this in place of a traceback
    _error._render_traceback_ = lambda error: [str(error)]  # type: ignore[union-attr]


def require(holds: Any, otherwise: str) -> None:
    """Check what a reader has typed, and stop the cell with one sentence if it cannot be used."""
    if not holds:
        raise InputError(otherwise)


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


@dataclass
class Case:
    """One small input for an exercise, its right answer, and a hint."""

    arguments: tuple[Any, ...]
    gives: Any
    hint: str


def case(*arguments: Any, gives: Any, hint: str) -> Case:
    return Case(arguments, gives, hint)


def check(function: Callable[..., Any], *cases: Case) -> None:
    """Try a reader's function on each case, and print the first thing that is wrong."""
    print(verdict(function, *cases))


def verdict(function: Callable[..., Any], *cases: Case) -> str:
    for one in cases:
        call = f"{function.__name__}({', '.join(map(repr, one.arguments))})"
        try:
            answer = _plain(function(*copy.deepcopy(one.arguments)))
        except Exception as error:
            return f"Not yet: {call} raises {type(error).__name__}: {error}"  # the hint is for a wrong answer
        if answer is None and {step.opname for step in dis.get_instructions(function)} <= _STEPS_OF_A_BLANK:
            return f"Your turn: make {function.__name__} return its answer."
        if answer is None and one.gives is not None:
            return f"Not yet: {call} gives nothing back. Is a `return` missing?"
        if not _same(answer, one.gives):
            wrong = f"{call} gives {answer!r}, and should give {one.gives!r}."
            return f"Not yet: {wrong}\n{one.hint}"
    return f"Right, on all {len(cases)} cases."


def _plain(value: Any) -> Any:
    """Tensors and arrays become lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _same(answer: Any, right: Any) -> bool:
    answer = _plain(answer)
    if isinstance(right, list | tuple):
        if not isinstance(answer, list | tuple) or len(answer) != len(right):
            return False
        return all(map(_same, answer, right))
    if isinstance(right, float) and isinstance(answer, int | float):
        return math.isclose(answer, right, rel_tol=2e-3, abs_tol=1e-6)
    return bool(answer == right)


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Show one line that counts the seconds. Yields a function that adds a detail."""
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
    finally:
        over.set()
        clock.join()
        line.update(text(ending), raw=True)


def new_folder(parent: Path, name: str) -> Path:
    """A path not yet in use, such as `run-2`, so that a repeated cell loses nothing."""
    paths = (parent / f"{name}-{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
