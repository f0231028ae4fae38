"""Runs the engine beside an event loop: steps on a thread, and commands between two steps."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from .core import Engine, Request

T = TypeVar("T")


class Driver:
    """Keep `run` going as a task. Handlers then call `generate`, and change the engine through `between_steps`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.paused = False
        self._arrived: list[Request] = []
        self._listeners: dict[Request, tuple[asyncio.Event, bool]] = {}
        self._turn = asyncio.Lock()
        self._work = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._arrived) + len(self.engine.waiting)

    async def run(self) -> None:
        """Step for ever. An error here is the engine's death."""
        while True:
            await self._work.wait()
            due = time.monotonic() + self.engine.config.token_time_s
            async with self._turn:
                if self.paused or not (self.waiting or self.engine.running):
                    self._work.clear()
                    continue
                while self._arrived:
                    self.engine.add(self._arrived.pop(0))
                for request in await asyncio.to_thread(self.engine.step):
                    event, each_token = self._listeners.get(request, (None, False))
                    if event and (each_token or request.finish_reason):
                        event.set()
            await asyncio.sleep(max(0, due - time.monotonic()))

    async def generate(self, request: Request, each_token: bool) -> AsyncGenerator[None, None]:
        """Yields when the request has ended, and on request also as it gains tokens. Leaving early aborts it."""
        event = asyncio.Event()
        self._listeners[request] = (event, each_token)
        self._arrived.append(request)
        self._work.set()
        try:
            while not request.finish_reason:
                await event.wait()
                event.clear()
                yield
        finally:
            request.finish_reason = request.finish_reason or "abort"
            del self._listeners[request]

    async def between_steps(self, function: Callable[..., T], *args: Any) -> T:
        async def call() -> T:
            async with self._turn:
                return await asyncio.to_thread(function, *args)

        return await asyncio.shield(call())  # a thread cannot be cancelled, so it must keep its turn

    async def pause(self, mode: str, clear_cache: bool) -> None:
        if mode == "wait":
            draining = list(self._listeners)
            while not self.paused and any(request.finish_reason is None for request in draining):
                await asyncio.sleep(0.01)
        async with self._turn:
            self.paused = True
            if mode == "abort":
                for request, (event, _) in self._listeners.items():
                    request.finish_reason = "abort"
                    event.set()
            if clear_cache:
                self.engine.reset_prefix_cache(preempt=True)

    def resume(self) -> None:
        self.paused = False
        self._work.set()
