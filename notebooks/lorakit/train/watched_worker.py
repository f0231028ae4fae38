"""The trainer's side of the rollout worker."""

import logging
import os
import threading
import time
from multiprocessing.connection import wait
from typing import Any

from ..errors import ending
from .compat import RolloutWorker
from .rollouts import EXPLAINED
from .worker_process import WorkerProcess

log = logging.getLogger(__name__)


class WatchedWorker(RolloutWorker):
    """The trainer's side of a `WorkerProcess`. It ends the trainer within a second if that dies.

    The trainer's own thread cannot: it may be blocked for good, on a message that the worker left half written.
    """

    started: WorkerProcess
    for_the_loop: dict[str, Any]

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, **self.for_the_loop)
        started, self._stopping = self.started, threading.Event()
        self.rollout_buffer = started.shared["samples_queue"]
        self.metrics_queue = started.shared["metrics_queue"]
        for name in ("model_version_value", "heartbeat_value", "failed_event", "exception_info_queue"):
            setattr(self, f"_{name}", started.shared[name])

    def start(self) -> None:
        self._heartbeat_value.value = time.time()
        threading.Thread(target=self._watch, name="worker-watcher", daemon=True).start()
        self.started.begin(self._loop_kwargs)

    def stop(self) -> None:
        self._stopping.set()
        self.started.process.kill()

    def _watch(self) -> None:
        process, (reward,) = self.started.process, self._loop_kwargs["reward_funcs"]
        while not wait([process.sentinel], timeout=1) and process.is_alive():  # its children hold the sentinel too
            pass
        if self._stopping.is_set():
            return
        process.join()
        if process.exitcode != EXPLAINED:
            how = ending(process.exitcode or 0)
            log.error("The rollout worker, which runs reward=%s, %s. logs/trainer.log has more.", reward.label, how)
        os._exit(1)


def watched(started: WorkerProcess | None, **for_the_loop: Any) -> type:
    """The class to put in TRL's place. TRL both calls it and tests instances against it, so a partial will not do."""
    return type("WatchedWorker", (WatchedWorker,), {"started": started, "for_the_loop": for_the_loop})
