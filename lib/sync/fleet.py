"""What the parts of a sync share: the replicas, news of them, and background tasks."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from .checks import Info
from .replica import Replica

log = logging.getLogger(__name__)


class Fleet:
    """The replicas. Whoever changes a state calls `event` or `changed`, which wakes `until`."""

    def __init__(self, replicas: Sequence[Replica], record: Callable[[dict[str, Any]], None]) -> None:
        self.replicas = list(replicas)
        self.info: dict[Replica, Info] = {}  # of those that have passed the start-up checks
        self._record = record
        self._news = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.up]

    def event(self, kind: str, replica: Replica | None = None, *, warning: str = "", **details: Any) -> None:
        """Record what happened and wake whoever waits on it."""
        if replica:
            details["replica"] = replica.index
        if warning:
            details["message"] = f"{replica} {warning}" if replica else warning
            log.warning(details["message"])
        self._record({"event": kind, **details})
        self.changed()

    def changed(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._news.wait()
        return bool(condition())

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start work that outlives the request that asked for it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
