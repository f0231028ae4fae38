"""The rollout worker, as the trainer sees it. `rollouts.py` is what runs in its process.

This file imports nothing heavy, so that the process can start before the trainer's own imports, and the two import
torch side by side. It spawns and never forks, which would not be safe on macOS.
"""

import ctypes
import logging
import multiprocessing
import os
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Any

from .. import events
from ..errors import ending
from ..imports import uncollected
from .counting_queue import CountingQueue

log = logging.getLogger(__name__)

EXPLAINED = 3  # the exit code of a worker that has logged why it ends


class Pace(ctypes.Structure):
    """What the trainer tells the worker, for `pacing.py`."""

    _fields_ = (("limit", ctypes.c_int64), ("newest_version", ctypes.c_int64))


class Worker:
    """What TRL takes as `rollout_worker`. Its process starts at once, imports, and waits.

    Fill `settings` with the arguments of `rollouts.Loop`. TRL calls `start` once the first adapter is served, and
    `stop` at the end. If the process dies in between, the trainer's ends within a second.
    """

    def __init__(self, queue_size: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.settings: dict[str, Any] = {}
        self.pace = context.RawValue(Pace)
        self.rollout_buffer = CountingQueue(queue_size, context)
        self.metrics_queue = context.Queue(4096)
        self._version = context.Value("i", 0)
        self._heartbeat = context.Value("d", 0.0)
        self._stopping = threading.Event()
        # Queues and locks can only be inherited. These are the arguments of TRL's `_child_main`.
        self._shared = {
            "samples_queue": self.rollout_buffer,
            "metrics_queue": self.metrics_queue,
            "model_version_value": self._version,
            "heartbeat_value": self._heartbeat,
            "stop_event": context.Event(),
            "child_ready_event": context.Event(),
            "failed_event": context.Event(),
            "exception_info_queue": context.Queue(1),
        }
        inbox, self._outbox = context.Pipe(duplex=False)
        # Not a daemon, as TRL's is: a daemon may have no children.
        self._process = context.Process(target=_work, args=(inbox, self._shared, self.pace))
        self._process.start()
        inbox.close()

    def start(self) -> None:
        self._heartbeat.value = time.time()
        threading.Thread(target=self._watch, name="worker-watcher", daemon=True).start()
        self._outbox.send(self.settings)

    def stop(self) -> None:
        self._stopping.set()
        self._process.kill()  # asked nicely, it would wait 15 s to hand over samples that nobody will read

    def update_model_version(self, model_version: int) -> None:
        self._version.value = model_version

    def check_health(self, stale_after_s: float) -> None:
        silent_s = time.time() - self._heartbeat.value
        if silent_s > stale_after_s:
            raise RuntimeError(f"The rollout worker has hung: it has given no sign of life for {silent_s:.0f} s.")

    def _watch(self) -> None:
        """On a thread, since the trainer's own may be blocked for good on a message that was left half written."""
        process = self._process
        while not wait([process.sentinel], timeout=1) and process.is_alive():  # its children hold the sentinel too
            pass
        if self._stopping.is_set():
            return
        process.join()
        if process.exitcode != EXPLAINED:
            log.error("The rollout worker %s. logs/trainer.log has more.", ending(process.exitcode or 0))
        os._exit(1)


def _work(inbox: Connection, shared: dict[str, Any], pace: Pace) -> None:
    events.send_to_launcher()
    with uncollected():
        from . import rollouts

    rollouts.generate(inbox.recv() | {"pace": pace}, shared)
