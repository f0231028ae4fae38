"""One launcher at a time uses a run folder. Others can see who it is, and ask it to stop the run."""

import contextlib
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from .. import runfolder
from ..errors import InputError
from ..runfolder.names import STAGING

LOCK = ".lock"
STOP = ".stop"
POLL_S = 0.1
ANSWER_S = 5.0


class Holder(NamedTuple):
    """The launcher that has the lock. The folder may be on a disk that other machines share."""

    host: str
    pid: int

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()


@contextlib.contextmanager
def only_user_of(out: Path) -> Iterator[None]:
    """Makes the folder if need be, and removes it again if nothing is put in it."""
    is_new = not out.exists()
    names = os.listdir(out) if out.is_dir() else []
    is_ours = runfolder.RUN in names or STAGING in names
    is_ours_or_empty = is_ours or all(name.startswith(".") for name in names)
    if not is_new and not (out.is_dir() and is_ours_or_empty):
        raise InputError(f"{out} already holds something that is not a run. Choose a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    with (out / LOCK).open("ab", buffering=0) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is using {out}.") from None
        except OSError as error:
            _remove_if_unused(out, is_new)
            cause = f"The disk that holds {out} cannot lock files ({error.strerror}), so two runs could write into it."
            raise InputError(f"{cause} Choose an --out on another disk, and move the run when it has ended.") from None
        try:
            with runfolder.writing(out / LOCK):
                lock.truncate(0)
                lock.write(f"{socket.gethostname()} {os.getpid()}\n".encode())
            (out / STOP).unlink(missing_ok=True)
            yield
        finally:
            _remove_if_unused(out, is_new)


def _remove_if_unused(out: Path, is_new: bool) -> None:
    if is_new and out.is_dir() and os.listdir(out) == [LOCK]:
        (out / LOCK).unlink()
        out.rmdir()


def holder(out: Path) -> Holder | None:
    with contextlib.suppress(OSError), (out / LOCK).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            host, _, pid = lock.read().partition(" ")
            return Holder(host or socket.gethostname(), int(pid or 0))  # it may not have signed yet
    return None


def request_stop(out: Path) -> bool:
    """Whether there was a run to stop. A file asks, since a signal would also hit a notebook that started it."""
    launcher = holder(out)
    if not launcher:
        return False
    if not launcher.is_here:
        raise InputError(f"{out} is running on {launcher.host}, as process {launcher.pid}. Stop it there.")
    (out / STOP).touch()
    deadline = time.monotonic() + ANSWER_S  # a launcher that is still checking the data answers later
    while (out / STOP).exists() and holder(out) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return True


@contextlib.contextmanager
def on_stop_request(out: Path, stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` from a thread, so that it works while the caller is busy or idle."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(POLL_S):
            if (out / STOP).exists():
                stop()
                (out / STOP).unlink(missing_ok=True)

    threading.Thread(target=watch, name="stop-requests", daemon=True).start()
    try:
        yield
    finally:
        over.set()
