"""What the parts of a sync share: the replicas, news of them, and background tasks."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator
from typing import Any

from .checks import Info
from .replica import Replica

log = logging.getLogger(__name__)
Event = dict[str, Any]


class Fleet:
    """The replicas. Whoever changes a state calls `event` or `changed`, which wakes `until`."""

    def __init__(self, record: Callable[[Event], None]) -> None:
        self.replicas: list[Replica] = []
        self.info: dict[Replica, Info] = {}  # of those that have passed the start-up checks
        self._record = record
        self._news = asyncio.Event()
        self._last_said: dict[Hashable, float] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.up]

    def event(self, kind: str, replica: Replica | None = None, *, warning: str = "", **details: Any) -> None:
        """Record what happened and wake whoever waits on it. Only a warning has a `message`."""
        if replica:
            details["replica"] = replica.index
        if warning:
            details["message"] = f"{replica} {warning}" if replica else warning
            log.warning(details["message"])
        self._record({"event": kind, **details})
        self.changed()

    def is_news(self, subject: Hashable, every_s: float = 60.0) -> bool:
        """True at most once in `every_s` for each subject."""
        now = time.monotonic()
        if subject in self._last_said and now - self._last_said[subject] < every_s:
            return False
        self._last_said[subject] = now
        return True

    def warn_once(self, warning: str, replica: Replica | None = None) -> None:
        if self.is_news((replica, warning), every_s=float("inf")):
            self.event("warning", replica, warning=warning)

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

    def repeat(self, step: Callable[..., Awaitable[None]], every_s: float, *args: Any) -> None:
        """Run `step(*args)` in the background for ever, whatever it raises."""

        async def loop() -> None:
            while True:
                with self.surviving():
                    await step(*args)
                await asyncio.sleep(every_s)

        self.spawn(loop())

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """Record an unforeseen error and go on. In background work, nobody else would see it."""
        try:
            yield
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.name} ({frame.filename}:{frame.lineno})"
            if self.is_news(place):
                what = f"{type(error).__name__}: {error}"
                self.event("crashed", warning=f"A background task goes on after an error in {place}: {what}")

    async def close(self) -> None:
        while tasks := list(self._tasks):  # a cancelled load starts tasks that undo it
            self._tasks.clear()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def since(started: float) -> float:
    return round(time.monotonic() - started, 4)


async def all_of(works: Iterable[Awaitable[Any]]) -> list[Any]:
    """A plain `asyncio.gather` forgets a cancellation if one of the works fails just then."""
    results = await asyncio.gather(*works, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
