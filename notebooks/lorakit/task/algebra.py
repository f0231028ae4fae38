"""Asks math-verify whether two answers are equal as mathematics."""

import atexit
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

CPU_LIMIT_S = 3.0

logger = logging.getLogger(__name__)


class Grader:
    """math-verify in a child process that dies when one answer takes too long.

    Callers may be on a thread, where math-verify's own signal timeouts cannot work, or in a daemon
    process, which may not use `multiprocessing`. A plain subprocess has neither problem.
    """

    def __init__(self) -> None:
        self.failures = 0  # how often the child has died or run out of time
        self.forget_the_child()

    def forget_the_child(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def equivalent(self, answer: str, gold: str) -> bool:
        with self._lock:
            if self._child and self._child.poll() is not None:
                self._count_failure("between two answers")
            try:
                verdict = self._ask(answer, gold)
            except BaseException:
                # After an interrupt, the next answer would get this one's verdict.
                self.close()
                raise
            if not verdict:
                self._count_failure(f"while comparing {answer[:80]!r} with {gold[:80]!r}, which scores 0")
            return verdict == "true"

    def _ask(self, answer: str, gold: str) -> str:
        """The child's verdict, or nothing if it died."""
        if self._child is None:
            self._start()
        assert self._child and self._child.stdin and self._child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([answer, gold]), file=self._child.stdin, flush=True)
        return self._child.stdout.readline().strip()

    def _count_failure(self, when: str) -> None:
        assert self._child
        status = self._child.wait()
        self.close()
        self.failures += 1
        if str(self.failures).rstrip("0") == "1":  # the 1st, the 10th, the 100th...
            timed_out = status == -signal.SIGPROF
            cause = f"ran past {CPU_LIMIT_S:g} s of CPU time" if timed_out else f"died with status {status}"
            logger.warning("The grader %s %s. Failures so far: %d.", cause, when, self.failures)

    def _start(self) -> None:
        program = Path(__file__).with_name("algebra_process.py")
        command = [sys.executable, "-P", str(program), str(CPU_LIMIT_S)]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        assert self._child.stdout
        if not self._child.stdout.readline():
            raise RuntimeError(f"The grader did not start. Run `{' '.join(command)}` to see why.")

    def close(self) -> None:
        if self._child:
            self._child.kill()
            with contextlib.suppress(BrokenPipeError):
                self._child.communicate()
            self._child = None


grader = Grader()
atexit.register(grader.close)
# A fork needs a child of its own, or two processes would read each other's verdicts.
os.register_at_fork(after_in_child=grader.forget_the_child)
