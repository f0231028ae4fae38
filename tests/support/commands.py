"""Runs `lorasync` as a user would, and keeps track of every process it starts."""

import contextlib
import os
import subprocess
import sys
import time

import psutil


def wait_for(condition, timeout=300, every=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every)
    return result


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class Command:
    def __init__(self, log, *arguments, env=None, program=(sys.executable, "-m", "lorasync"), cwd=None):
        self._log, self.seen = log, set()
        with log.open("w") as output:
            self.process = psutil.Popen(
                [*program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                cwd=cwd,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [self.process, *self.descendants()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.seen.update(self.process.children(recursive=True))
        return [process for process in self.seen if alive(process)]

    def find(self, *words):
        """The oldest descendant whose command line holds these words."""
        for process in sorted(self.descendants(), key=lambda process: (process.create_time(), process.pid)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if all(word in " ".join(process.cmdline()) for word in words):
                    return process
        raise LookupError(words)

    def wait_until(self, condition, every=0.05):
        def reached():
            self.descendants()
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_for(reached, timeout=1500, every=every)

    def finish(self):
        """The exit code, once nothing that the command started is left."""
        self.wait_until(lambda: self.process.poll() is not None, every=0.2)
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.descendants(), timeout=20)
        assert [process.cmdline() for process in self.descendants()] == []
        return self.process.wait()


def run_arguments(out, preset="laptop", **settings):
    return ["run", preset, "--out", out, *(f"--set={key}={value}" for key, value in settings.items())]
