"""The rollout worker's process, started before the trainer's own imports so that the two import side by side.

TRL spawns it once the model is loaded, and then waits for it to import torch all over again. This file imports
nothing heavy. It spawns and never forks, which would not be safe on macOS.
"""

import ctypes
import multiprocessing
import multiprocessing.queues
from multiprocessing.connection import Connection
from typing import Any

from .. import events
from ..imports import uncollected


class CountingQueue(multiprocessing.queues.Queue):
    """A queue that counts its own items. The standard `qsize` raises on macOS, and TRL calls it for every sample."""

    def __init__(self, maxsize: int, ctx: Any) -> None:
        super().__init__(maxsize, ctx=ctx)
        self._count = ctx.Value("i", 0)

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._count

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])
        self._count = state[1]

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(obj, block, timeout)
        self._add(1)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        item = super().get(block, timeout)
        self._add(-1)
        return item

    def qsize(self) -> int:
        return max(0, self._count.value)  # a get can be counted before its put

    def _add(self, change: int) -> None:
        with self._count.get_lock():
            self._count.value += change


class Pace(ctypes.Structure):
    """What the trainer tells the worker, for `pacing.py`."""

    _fields_ = (("limit", ctypes.c_int64), ("newest_version", ctypes.c_int64))


class WorkerProcess:
    """Imports, and then waits for `begin`. Queues and locks can only be inherited, so all are made here.

    `shared` holds them under the names of TRL's `_child_main`.
    """

    def __init__(self, queue_size: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.ours = {"pace": context.RawValue(Pace)}
        self.shared: dict[str, Any] = {
            "samples_queue": CountingQueue(queue_size, context),
            "model_version_value": context.Value("i", 0),
            "stop_event": context.Event(),
            "child_ready_event": context.Event(),
            "heartbeat_value": context.Value("d", 0.0),
            "failed_event": context.Event(),
            "exception_info_queue": context.Queue(1),
            "metrics_queue": context.Queue(4096),
        }
        inbox, self._outbox = context.Pipe(duplex=False)
        # Not a daemon, as TRL's is: a daemon may have no children, and a reward may want some.
        self.process = context.Process(target=_work, args=(inbox, self.shared, self.ours))
        self.process.start()
        inbox.close()

    def begin(self, settings: dict[str, Any]) -> None:
        self._outbox.send(settings)


def _work(inbox: Connection, shared: dict[str, Any], ours: dict[str, Any]) -> None:
    events.send_to_launcher()
    with uncollected():
        from . import rollouts

    rollouts.generate(inbox.recv() | ours, shared)
