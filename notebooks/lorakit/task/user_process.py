"""The one process in which the user's code runs, seen from outside.

`user_host.py` is its program.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection
from concurrent.futures import Future
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from ..errors import RewardError, ending
from . import calls, user_host
from .loading import Source

log = logging.getLogger(__name__)

# What a Job is given. The user's files see them only while they are imported.
_LOGINS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "SWANLAB_API_KEY")
_OF_THE_KIT = ("LORASYNC_GATEWAY_TOKEN", "LORASYNC_RECEIVER_SECRET")
_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OF_A_NOTEBOOK = ("MPLBACKEND",)


class UserProcess:
    """Starts at once, and ends at `close` or when this process does, together with all that it has started.

        process = UserProcess(rewards, tools, environment)
        values = await process.ask("reward", source, columns, False)  # a method of `user_host.UsersCode`
        process.close()

    It sees no GPU, no rank's variables, no token and none of the variables in `hidden`.
    """

    def __init__(
        self,
        rewards: list[Source],
        tools: list[Source],
        environment: Source | None,
        *,
        hidden: Collection[str] = (),
        directory: Path | None = None,
        quiet: bool = False,
    ) -> None:
        self.grader_failures = 0
        self._labels = ", ".join(source.label for source in [*rewards, *tools, environment] if source)
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._sending, self._ending = threading.Lock(), threading.Lock()
        self._obituary = ""

        self._connection, theirs = Pipe()
        program = f"from {user_host.__name__} import main; main()"
        output = subprocess.DEVNULL if quiet else None
        with theirs:
            self._child = subprocess.Popen(
                # -P: files in the user's directory shadow nothing. -B: nothing is written into it
                [sys.executable, "-P", "-B", "-u", "-c", program, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=_variables(hidden),
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._scratch = Path(tempfile.mkdtemp(prefix="lorasync-code-"))
        threading.Thread(target=self._listen, name="users-code-listener", daemon=True).start()
        self._undertaker = threading.Thread(target=self._bury, name="users-code-watcher", daemon=True)
        self._undertaker.start()

        secrets = {name: os.environ[name] for name in _LOGINS if name in os.environ}
        frozen_s = calls.HUNG_S + calls.SLOW_S
        self._send(user_host.Setup(rewards, tools, environment, secrets, self._scratch, frozen_s))
        self._loaded = self._request("load")

    async def ready(self) -> None:
        """Returns once the files are imported. Raises RewardError if one cannot be."""
        if not self._loaded.done():
            await calls.timed(f"Importing {self._labels}", asyncio.wrap_future(self._loaded))
        self._loaded.result()

    async def ask(self, method: str, *arguments: Any) -> Any:
        await self.ready()
        return await asyncio.wrap_future(self._request(method, *arguments))

    def close(self) -> None:
        self._child.kill()
        self._undertaker.join()

    def _request(self, method: str, *arguments: Any) -> Future[Any]:
        number, answer = next(self._numbers), Future[Any]()
        # A running future cannot be cancelled, so a caller that gives up harms no other.
        answer.set_running_or_notify_cancel()
        with self._ending:
            if self._obituary:
                answer.set_exception(RewardError(self._obituary))
                return answer
            self._waiting[number] = answer
        self._send((number, method, arguments))
        return answer

    def _send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_bury` tells of its end
            self._connection.send(message)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._hear(*self._connection.recv())
        with self._sending:
            self._connection.close()

    def _hear(self, kind: str, number: int, value: Any) -> None:
        if kind == "warning":
            log.warning("%s", value)
        elif kind == "grader_failures":
            self.grader_failures = value
        elif answer := self._waiting.pop(number, None):
            if kind == "error":
                answer.set_exception(RewardError(value))
            else:
                answer.set_result(value)

    def _bury(self) -> None:
        """The connection cannot tell of the end, since a fork of the process holds it open."""
        code = self._child.wait()
        # macOS raises PermissionError for an empty group.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        shutil.rmtree(self._scratch, ignore_errors=True)
        with self._ending:
            self._obituary = f"The process that runs {self._labels} {ending(code)}."
        for number in list(self._waiting):
            self._hear("error", number, self._obituary)


def _variables(hidden: Collection[str]) -> dict[str, str]:
    """A model that a reward loads must not take the trainer's GPU or join its ranks."""
    dropped = {*hidden, *_LOGINS, *_OF_THE_KIT, *_OF_A_RANK, *_OF_A_NOTEBOOK}
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    kept = {name: value for name, value in kept.items() if not name.startswith("TORCHELASTIC_")}
    return kept | {"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
