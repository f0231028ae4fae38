"""Finds out where each rank of a trainer stands, when a run has hung."""

import atexit
import contextlib
import faulthandler
import os
import signal
import time
from pathlib import Path

STACKS_ENV = "LORASYNC_STACKS"
FRAMES_SHOWN = 12


def offer_stack(rank: str) -> None:
    """Let the launcher ask this rank where it stands. That works even while native code holds the interpreter."""
    if folder := os.environ.get(STACKS_ENV):
        file = Path(folder, f"{rank}-{os.getpid()}.stack")
        faulthandler.register(signal.SIGUSR1, file.open("w"))
        atexit.register(file.unlink, missing_ok=True)  # its id may then be another process's


def stacks(folder: Path, log: Path) -> list[str]:
    """The top of each rank's main thread. Every thread's whole stack goes into `log`."""
    files = {file: file.stem.split("-") for file in sorted(folder.glob("*.stack"))}
    for _, pid in files.values():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGUSR1)
            os.kill(int(pid), signal.SIGCONT)  # it may have been stopped
    time.sleep(2)
    dumps = {rank: file.read_text(errors="replace") for file, (rank, _) in files.items() if file.exists()}
    log.write_text("".join(f"Rank {rank}\n{dump}\n" for rank, dump in dumps.items()))
    lines = []
    for rank, dump in dumps.items():
        frames = dump.rpartition("first):\n")[2].splitlines() or ["  It did not answer."]
        lines += [f"Rank {rank}, innermost call first (logs/{log.name} has every thread):", *frames[:FRAMES_SHOWN]]
    return lines
