"""Care for the imports of torch and transformers, which take seconds."""

import contextlib
import gc
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

ASK_AGAIN_S = 0.1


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


@contextlib.contextmanager
def whole_imports() -> Iterator[None]:
    """In this block, an interrupt waits for any import that is under way.

    A half-imported torch cannot be imported again, so a notebook's kernel would have to be restarted.
    """
    interrupt = signal.getsignal(signal.SIGINT)
    if not callable(interrupt) or threading.current_thread() is not threading.main_thread():
        yield  # no KeyboardInterrupt can come here
        return
    outer_imports = _import_depth(inspect.currentframe())
    waiting: list[threading.Timer] = []

    def interrupt_or_wait(signum: int, frame: FrameType | None) -> None:
        while waiting:
            waiting.pop().cancel()
        if _import_depth(frame) <= outer_imports:
            interrupt(signum, frame)
            return
        waiting.append(threading.Timer(ASK_AGAIN_S, signal.pthread_kill, (threading.get_ident(), signum)))
        waiting[0].start()

    signal.signal(signal.SIGINT, interrupt_or_wait)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        if waiting:
            waiting.pop().cancel()
            interrupt(signal.SIGINT, None)


def _import_depth(frame: FrameType | None) -> int:
    return sum("importlib._bootstrap" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
