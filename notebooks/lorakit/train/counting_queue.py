"""The queue that carries samples from the rollout worker to the trainer."""

import multiprocessing.queues
from typing import Any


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
