"""What lies between the proxy and a replica on another machine: a token check, and faults on demand."""

import asyncio
from dataclasses import dataclass

from aiohttp import web

from .replica import serve


@dataclass
class Fault:
    """What to do to the next `times` requests whose path starts with `path`, or to all of them.

    status      answer with `status` and do not forward
    reset       close the connection and do not forward
    lose_reply  forward, then close the connection
    hang        hold the request until the fault is removed
    cut         forward, but answer with `status` if no reply has come in `after_s`
    """

    kind: str
    path: str = "/"
    times: int | None = None
    status: int = 503
    after_s: float = 1.0


class Gateway:
    """It calls its replica without a second connection. While that is stopped, it answers 502."""

    def __init__(self, replica, token):
        self.replica, self.token, self.faults = replica, token, []

    async def __aenter__(self):
        self._runner, self.url = await serve(self._handle)
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.Response(status=401, text="Unauthorized")
        body = await request.read()
        fault = self._take_fault(request.path)
        match fault and fault.kind:
            case "status":
                return web.Response(status=fault.status, text="The gateway could not reach the replica.")
            case "reset":
                return hang_up(request)
            case "lose_reply":
                await self.forward(request, body)
                return hang_up(request)
            case "hang":
                while fault in self.faults:
                    await asyncio.sleep(0.02)
            case "cut":
                try:
                    return await asyncio.wait_for(self.forward(request, body), fault.after_s)
                except TimeoutError:
                    return web.Response(status=fault.status, text="The replica took too long to answer.")
        return await self.forward(request, body)

    def _take_fault(self, path):
        for fault in self.faults:
            if path.startswith(fault.path) and fault.times != 0:
                fault.times = fault.times and fault.times - 1
                return fault

    async def forward(self, request, body):
        if self.replica.alive:
            work = asyncio.create_task(self.replica.answer(request, body))
            self.replica.at_work.add(work)
            try:
                await asyncio.wait([work])
            finally:
                self.replica.at_work.discard(work)
                work.cancel()  # the client may have gone
            if not work.cancelled():
                return work.result()
        streaming = request.writer.output_size > 0
        return hang_up(request) if streaming else web.Response(status=502, text="Bad Gateway")


def hang_up(request):
    if request.transport:
        request.transport.abort()
    return web.Response(status=502)
