"""The proxy's routes. To TRL they are one vLLM server; nothing else is forwarded."""

import asyncio
import copy
from pathlib import Path
from typing import Self

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from ..sync import Broadcast, LoadError, Replica
from ..sync.fleet import Fleet
from ..sync.pause import Pause
from ..sync.replica import Trouble
from . import bodies, metrics
from .config import ProxyConfig
from .forward import Forwarder, error_reply
from .pool import Pool
from .records import Records
from .roster import Roster
from .router import Router


class Proxy:
    """`async with Proxy(config, port) as proxy:` serves on `proxy.url`, which is always loopback."""

    def __init__(self, config: ProxyConfig, port: int = 0) -> None:
        if not 0 <= port <= 65_535:  # uvloop would wrap it around
            raise ValueError(f"The port must be from 0 to 65535, not {port}.")
        self.config, self._port = config, port
        self.records = Records(config.records)
        self.router = Router(len(config.replicas), config.routing, imbalance=config.imbalance)

    async def __aenter__(self) -> Self:
        config = self.config
        # No connection limit, or control calls would queue behind rollouts. vLLM closes idle connections after 5 s.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
        )
        replicas = [Replica(i, url, self._session, config.token_for(url)) for i, url in enumerate(config.replicas)]
        self.fleet = fleet = Fleet(replicas, self.records.event)
        self.pause = Pause(fleet, config.sync == "overlap", config.pause_lease_s)
        self.broadcast = Broadcast(
            fleet,
            self.pause,
            load_timeout_s=config.load_timeout_s,
            grace_s=config.grace_s,
            retry_s=config.retry_s,
            check_policy=config.check_policy,
        )
        self.pool = Pool(config, fleet, self.broadcast, self.pause, self.router, self.records)
        # handler_cancellation makes a client's disconnect reach the replica, which then stops generating.
        self._runner = web.AppRunner(self._app(), handler_cancellation=True, access_log=None, shutdown_timeout=0.2)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096).start()
        except OSError:
            await self.__aexit__()
            raise
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        for replica in replicas:
            fleet.spawn(self.pool.watch(replica))
        if config.replicas_file:
            fleet.spawn(self._follow(config.replicas_file))
        fleet.spawn(self._flush_records())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.pause.active:
            await self.pause.resume()
        await self._runner.cleanup()
        await self.fleet.close()
        await self._session.close()
        self.records.flush()

    async def _follow(self, replicas_file: Path) -> None:
        fleet, config = self.fleet, self.config
        roster = Roster(replicas_file, config, lambda message: fleet.event("warning", warning=message))
        while True:
            for url in roster.newcomers():
                replica = Replica(len(fleet.replicas), url, self._session, config.token_for(url))
                fleet.replicas.append(replica)
                self.router.replicas = len(fleet.replicas)
                fleet.event("joined", replica, url=url)
                fleet.spawn(self.pool.watch(replica))
            await asyncio.sleep(config.poll_s)

    def _app(self) -> web.Application:
        forwarder = Forwarder(self.fleet, self.broadcast, self.router, self.records)
        app = web.Application(middlewares=[self._guard], client_max_size=self.config.max_body_bytes)
        app.add_routes(web.post(path, forwarder.handle) for path in bodies.ROLLOUT_ROUTES)
        app.add_routes(
            [
                web.post("/v1/load_lora_adapter", self._load),
                web.post("/v1/unload_lora_adapter", self._unload),
                web.post("/pause", self._pause),
                web.post("/resume", self._resume),
                web.get("/is_paused", self._is_paused),
                web.get("/health", self._health),
                web.get("/server_info", self._server_info),
                web.get("/v1/models", self._models),
                web.get("/version", self._from_any_replica),
                web.get("/openapi.json", self._from_any_replica),
                web.get("/metrics", self._metrics),
                web.get("/stats", self._stats),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        limit = self.config.max_body_bytes
        try:
            if (request.content_length or 0) > limit:  # refused unread
                raise web.HTTPRequestEntityTooLarge(limit, request.content_length or 0)
            return await handler(request)
        except bodies.BadRequest as error:
            return error_reply(400, str(error))
        except web.HTTPRequestEntityTooLarge:
            return error_reply(413, f"The request body is over the limit of {limit} bytes.")
        except web.HTTPClientError as error:
            return error_reply(error.status, f"The proxy does not serve {request.method} {request.path[:256]}.")
        except Trouble as trouble:
            return error_reply(503, str(trouble))

    def _up(self) -> list[Replica]:
        if self.pool.startup_errors:
            raise Trouble("; ".join(self.pool.startup_errors.values()))
        if not self.fleet.up:
            raise Trouble("No replica is up. " + "; ".join(f"{r}: {r.why_down}" for r in self.fleet.replicas))
        return self.fleet.up

    async def _load(self, request: web.Request) -> web.Response:
        body = bodies.decode(await request.read(), bodies.Load)
        if any(body.lora_name == info.model for info in self.fleet.info.values()):
            raise bodies.BadRequest("An adapter cannot take the base model's name.")
        try:
            with self.pause.during_load():
                # Shielded: a load stopped halfway would be neither live nor undone.
                await asyncio.shield(self.fleet.spawn(self.broadcast.load(body.lora_name, body.lora_path)))
        except LoadError as error:  # never 404, which TRL reports as a missing environment variable
            return error_reply(400 if error.permanent else 504, str(error))
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def _unload(self, request: web.Request) -> web.Response:
        name = bodies.decode(await request.read(), bodies.Unload).lora_name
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
        return web.json_response({"status": "resumed"})

    async def _is_paused(self, _: web.Request) -> web.Response:
        return web.json_response({"is_paused": self.pause.active})

    async def _health(self, _: web.Request) -> web.Response:
        await self.fleet.until(lambda: not self.pool.unseen, timeout=2)
        if self.pool.unseen:
            raise Trouble("The start-up checks are still running.")
        self._up()
        return web.Response()

    def _first(self) -> Replica:
        """A replica to describe the fleet by. TRL does not retry these routes, so one that is set aside will do."""
        return (self.fleet.up or list(self.fleet.info) or self._up())[0]

    async def _server_info(self, _: web.Request) -> web.Response:
        config = copy.deepcopy(self.fleet.info[self._first()].config)
        for key in ("max_loras", "max_lora_rank"):
            config["lora_config"][key] = min(info.get("lora_config", key) for info in self.fleet.info.values())
        return web.json_response({"vllm_config": config})

    async def _models(self, _: web.Request) -> web.Response:
        broadcast, first = self.broadcast, self._first()
        base = self.fleet.info[first].model
        cards = {n: card for n, card in first.listed.items() if n not in broadcast.live and n not in broadcast.retired}
        for name, version in broadcast.live.items():
            if any(held.loaded for held in version.copies.values()):
                cards[name] = {
                    "id": name,
                    "object": "model",
                    "root": version.path,
                    "parent": base,
                    "max_model_len": None,
                }
        return web.json_response({"object": "list", "data": list(cards.values())})

    async def _from_any_replica(self, request: web.Request) -> web.Response:
        for replica in self._up() * 2:
            try:
                return web.Response(text=await replica.ok("GET", request.path), content_type="application/json")
            except Trouble as trouble:
                failure = Trouble(f"{replica}: {trouble}")
        raise failure

    async def _metrics(self, _: web.Request) -> web.Response:
        up = self.fleet.up
        pages = await asyncio.gather(*(r.ok("GET", "/metrics", timeout=2) for r in up), return_exceptions=True)
        answered = {replica.index: page for replica, page in zip(up, pages, strict=True) if isinstance(page, str)}
        return web.Response(body=metrics.merge(answered, self.records.counts), content_type="text/plain")

    async def _stats(self, _: web.Request) -> web.Response:
        replicas = [
            {
                "url": replica.url,
                "up": replica.up,
                "why_down": None if replica.up else replica.why_down,
                "open": len(replica.rollouts),
                "versions": {n: v.copies[replica].state for n, v in self.broadcast.live.items() if replica in v.copies},
                "counts": {
                    what: count for (what, index), count in self.records.counts.items() if index == replica.index
                },
            }
            for replica in self.fleet.replicas
        ]
        sync = "pause" if self.pause.passed_on else "overlap"
        return web.json_response({"sync": sync, "replicas": replicas, "events": list(self.records.events)})

    async def _flush_records(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.records.flush()
