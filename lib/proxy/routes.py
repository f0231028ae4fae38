"""The proxy's routes. To TRL they are one vLLM server; nothing else is forwarded."""

import asyncio
import contextlib
import copy
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from ..sync import LoadError, Sync
from ..sync.checks import LOOPBACK
from ..sync.replica import Replica, Trouble, object_with
from ..sync.versions import is_eval
from . import bodies, metrics
from .forward import Forwarder, error_reply
from .records import Records
from .tenant import Tenant


class Routes:
    """The handlers of all but rollouts."""

    def __init__(self, sync: Sync, records: Records) -> None:
        self.fleet, self.broadcast, self.pause = sync.fleet, sync.broadcast, sync.pause
        self.watcher, self.records, self._tenant = sync.watcher, records, Tenant(sync)

    def app(self, forwarder: Forwarder, max_body_bytes: int) -> web.Application:
        app = web.Application(middlewares=[_errors_as_replies], client_max_size=max_body_bytes)
        for path in bodies.ROLLOUT_ROUTES:
            app.router.add_post(path, forwarder.handle)
        app.router.add_post("/v1/load_lora_adapter", self._load)
        app.router.add_post("/v1/unload_lora_adapter", self._unload)
        app.router.add_post("/pause", self._pause)
        app.router.add_post("/resume", self._resume)
        app.router.add_get("/is_paused", self._is_paused)
        app.router.add_get("/health", self._health)
        app.router.add_get("/server_info", self._server_info)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/version", self._from_any_replica)
        app.router.add_get("/openapi.json", self._from_any_replica)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/stats", self._stats)
        return app

    async def _load(self, request: web.Request) -> web.Response:
        body = bodies.decode(await request.read(), bodies.Load)
        name = body.lora_name
        if any(replica.is_base(name) for replica in self.fleet.replicas):
            raise bodies.BadRequest("An adapter cannot take the base model's name.")
        # The pause belongs to the trainer's sync, and an evaluation's load is no part of that.
        lease = contextlib.nullcontext() if is_eval(name) else self.pause.during_load()
        with lease:
            await self._tenant.admit(body.lora_path)
            # Shielded: a load stopped halfway would be neither live nor undone.
            await asyncio.shield(self.fleet.spawn(self.broadcast.load(name, body.lora_path)))
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload(self, request: web.Request) -> web.Response:
        name = bodies.decode(await request.read(), object_with("lora_name", str)).lora_name
        if not await self.broadcast.unload(name):
            return error_reply(404, f"The lora adapter '{name[:256]}' cannot be found.")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _pause(self, request: web.Request) -> web.Response:
        if request.query.get("mode", "abort") not in ("abort", "wait", "keep"):
            raise bodies.BadRequest("mode must be abort, wait or keep.")
        await self.pause.pause(request.rel_url.raw_query_string)
        return web.json_response({"status": "paused"})

    async def _resume(self, _: web.Request) -> web.Response:
        await asyncio.shield(self.fleet.spawn(self.pause.resume()))
        if self.pause.passed_on:
            await self.broadcast.confirm()
        return web.json_response({"status": "resumed"})

    async def _is_paused(self, _: web.Request) -> web.Response:
        return web.json_response({"is_paused": self.pause.active})

    async def _health(self, _: web.Request) -> web.Response:
        if not await self.fleet.until(lambda: not self.watcher.unseen, timeout=2):
            raise Trouble("The start-up checks are still running.")
        self._up()
        return web.Response()

    async def _server_info(self, _: web.Request) -> web.Response:
        infos = self.fleet.info
        config = copy.deepcopy(infos[self._spokesman()].config)
        for key in ("max_loras", "max_lora_rank"):
            config["lora_config"][key] = min(i.get("lora_config", key) for i in infos.values())
        return web.json_response({"vllm_config": config})

    async def _models(self, _: web.Request) -> web.Response:
        replica, live = self._spokesman(), self.broadcast.live
        cards = [card for name, card in replica.listed.items() if replica.is_base(name)]
        common = {"object": "model", "parent": self.fleet.info[replica].model, "max_model_len": None}
        cards += [{"id": v.name, "root": v.path, **common} for v in live.values() if v.holders()]
        return web.json_response({"object": "list", "data": cards})

    async def _from_any_replica(self, request: web.Request) -> web.Response:
        for replica in self._up() * 2:
            try:
                text = await replica.ask("GET", request.path)
                return web.Response(text=text, content_type="application/json")
            except Trouble as trouble:
                failure = Trouble(f"{replica}: {trouble}")
        raise failure

    async def _metrics(self, _: web.Request) -> web.Response:
        asked = {replica.index: replica.ask("GET", "/metrics", timeout=2) for replica in self.fleet.up}
        replies = await asyncio.gather(*asked.values(), return_exceptions=True)
        pages = {i: page for i, page in zip(asked, replies, strict=True) if isinstance(page, str)}
        merged = metrics.merge(pages, self.records.counts)
        return web.Response(body=merged, content_type="text/plain")

    async def _stats(self, _: web.Request) -> web.Response:
        sync = "pause" if self.pause.passed_on else "overlap"
        replicas = [self._stats_of(replica) for replica in self.fleet.replicas]
        events = list(self.records.events)
        return web.json_response({"sync": sync, "replicas": replicas, "events": events})

    def _stats_of(self, replica: Replica) -> dict[str, Any]:
        live, counts = self.broadcast.live.values(), self.records.counts.items()
        return {
            "url": replica.url,
            "up": replica.up,
            "standing": replica.standing,
            "why_down": None if replica.up else replica.why_down,
            "open": len(replica.rollouts),
            "versions": {v.name: v.copies[replica].state for v in live if replica in v.copies},
            "counts": {what: count for (what, index), count in counts if index == replica.index},
        }

    def _up(self) -> list[Replica]:
        if self.watcher.startup_errors:
            raise Trouble("; ".join(self.watcher.startup_errors.values()))
        if not self.fleet.up:
            raise Trouble(f"No replica is up. {self.broadcast.why_lacking(None)}")
        return self.fleet.up

    def _spokesman(self) -> Replica:
        """A replica to describe the fleet by. TRL does not retry, so one set aside will do."""
        return (self.fleet.up or list(self.fleet.info) or self._up())[0]


def from_a_web_page(request: web.Request) -> str | None:
    """Why to refuse it. Any page can post to a loopback port, or point its own name there."""
    if "Origin" in request.headers:
        return "A request with an Origin comes from a web page, and is refused."
    host, _, _port = request.headers.get("Host", "localhost").partition(":")
    if host.lower() not in LOOPBACK:
        return "The Host must be 127.0.0.1 or localhost, since a web page could point any other here."
    return None


@web.middleware
async def _errors_as_replies(request: web.Request, handler: Handler) -> web.StreamResponse:
    if refusal := from_a_web_page(request):
        return error_reply(403, refusal)
    limit, size = request.client_max_size, request.content_length or 0
    try:
        if size > limit:  # refused unread
            raise web.HTTPRequestEntityTooLarge(limit, size)
        return await handler(request)
    except bodies.BadRequest as error:
        return error_reply(400, str(error))
    except LoadError as error:  # never 404, which TRL reports as a missing environment variable
        return error_reply(400 if error.permanent else 504, str(error))
    except web.HTTPRequestEntityTooLarge:
        return error_reply(413, f"The request body is over the limit of {limit} bytes.")
    except web.HTTPClientError as error:
        route = f"{request.method} {request.path[:256]}"
        return error_reply(error.status, f"The proxy does not serve {route}.")
    except Trouble as trouble:
        return error_reply(503, str(trouble))
