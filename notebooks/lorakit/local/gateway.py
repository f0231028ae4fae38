"""Stands before one replica as the Jobs gateway does: checks the token, and gives the replica its late bucket.

Tests and notebooks inject their faults here, through `Gateway.faults` or by putting a list of them to `/_faults`.
"""

import argparse
import asyncio
import hmac
import os
from pathlib import Path
from typing import Literal, Self

import msgspec
import uvloop
from aiohttp import web
from yarl import URL

from lorasync.proxy.command import allow_many_connections
from lorasync.sync.replica import TRANSPORT_ERRORS, new_session

from .bucket import LateBucket


class Fault(msgspec.Struct, forbid_unknown_fields=True):
    """What to do to the next `times` requests whose path starts with `path`, or to all of them.

    status      answer with `status` and do not forward
    reset       close the connection and do not forward
    lose_reply  forward, then close the connection
    hang        hold the request until the fault is removed
    cut         forward, but answer with `status` if no reply has come in `after_s`
    base_model  forward a completion with no model name, so that the base model answers
    """

    kind: Literal["status", "reset", "lose_reply", "hang", "cut", "base_model"]
    path: str = "/"
    times: int | None = None
    status: int = 503
    after_s: float = 1.0


class Gateway:
    """`async with Gateway(replica_url, token) as gateway:` serves on `gateway.url`, on loopback."""

    def __init__(self, upstream: str, token: str, bucket: LateBucket | None = None, port: int = 0) -> None:
        self.upstream, self.bucket, self._port = upstream, bucket, port
        self._authorization = f"Bearer {token}".encode()
        self.faults: list[Fault] = []

    async def __aenter__(self) -> Self:
        self._session = new_session()
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.2)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()
        await self._session.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, self._authorization):
            return web.Response(status=401, text="Unauthorized")
        body = await request.read()
        try:
            if request.path == "/_faults":
                self.faults = msgspec.json.decode(body, type=list[Fault])
                return web.Response()
            fault = self._fault_for(request.path)
            kind = fault and fault.kind
            while kind == "hang" and fault in self.faults:
                await asyncio.sleep(0.02)
            if fault and kind == "status":
                return web.Response(status=fault.status, text="The gateway could not reach the Job.")
            if kind == "reset":
                return _hang_up(request)
            if kind == "base_model" and request.path.endswith("/completions"):
                body = msgspec.json.encode(msgspec.json.decode(body, type=dict) | {"model": ""})
            if self.bucket and request.path == "/v1/load_lora_adapter":
                load = msgspec.json.decode(body, type=dict)
                if load.get("lora_path"):
                    body = msgspec.json.encode(load | {"lora_path": str(self.bucket.look(str(load["lora_path"])))})
        except msgspec.DecodeError as error:
            return web.Response(status=400, text=str(error))
        if fault and kind == "cut":
            try:
                return await asyncio.wait_for(self._forward(request, body, lose_reply=False), fault.after_s)
            except TimeoutError:
                return web.Response(status=fault.status, text="The Job took too long to answer.")
        return await self._forward(request, body, lose_reply=kind == "lose_reply")

    def _fault_for(self, path: str) -> Fault | None:
        fault = next((f for f in self.faults if path.startswith(f.path) and f.times != 0), None)
        if fault and fault.times:
            fault.times -= 1
        return fault

    async def _forward(self, request: web.Request, body: bytes, lose_reply: bool) -> web.StreamResponse:
        url = URL(self.upstream + request.rel_url.raw_path_qs, encoded=True)
        headers = {name: value for name, value in request.headers.items() if name.lower().startswith("x-")}
        headers["Content-Type"] = request.content_type
        stream = web.StreamResponse()
        try:
            async with self._session.request(request.method, url, data=body or None, headers=headers) as reply:
                if reply.content_type == "text/event-stream":
                    stream.content_type = reply.content_type
                    await stream.prepare(request)
                    async for chunk in reply.content.iter_any():
                        await stream.write(chunk)
                    return stream
                content = await reply.read()
        except TRANSPORT_ERRORS:
            return _hang_up(request) if stream.prepared else web.Response(status=502, text="Bad Gateway")
        if lose_reply:
            return _hang_up(request)
        if self.bucket and request.path == "/v1/models":  # on Jobs the mount has the same path everywhere
            content = content.replace(bytes(self.bucket.mirror), bytes(self.bucket.bucket))
        return web.Response(status=reply.status, body=content, content_type=reply.content_type)


def _hang_up(request: web.Request) -> web.Response:
    if request.transport:
        request.transport.abort()
    return web.Response(status=502)


async def _serve(args: argparse.Namespace) -> None:
    bucket = None
    if args.lag_s:
        bucket = LateBucket(args.bucket, args.mirror, args.lag_s, args.miss_s, own_disk=args.own_disk)
    async with Gateway(args.upstream, os.environ[args.token_env], bucket, args.port):
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--upstream", required=True, metavar="URL")
    parser.add_argument("--token-env", required=True, metavar="NAME")
    parser.add_argument("--bucket", type=Path)
    parser.add_argument("--mirror", type=Path)
    parser.add_argument("--own-disk", type=Path, help="where the replica keeps what is delivered to it")
    parser.add_argument("--lag-s", type=float, default=0.0, help="above 0, needs --bucket and --mirror")
    parser.add_argument("--miss-s", type=float, default=1.0)
    allow_many_connections()
    uvloop.run(_serve(parser.parse_args()))
