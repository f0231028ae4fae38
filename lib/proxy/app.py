"""Puts a sync behind the proxy's routes, and starts and stops them."""

import asyncio
import dataclasses
import threading
from concurrent.futures import Future
from typing import Self

from aiohttp import web

from ..sync import Sync
from ..sync.fleet import Event
from ..sync.settings import Settings
from .config import ProxyConfig
from .forward import Forwarder
from .records import Records
from .roster import Roster
from .router import Router
from .routes import Routes
from .watch import RolloutWatcher


class Proxy:
    """Serves on `proxy.url`, which is always loopback, for as long as the block lasts.

        with Proxy(ProxyConfig(["http://node1:8000", "http://node2:8000"])) as proxy:
            train(vllm_server_base_url=proxy.url)

    That runs it on a thread, once each replica has been tried, and raises Misconfigured if one has
    the wrong flags. `async with` runs it on the caller's loop, and waits for nothing.
    """

    def __init__(self, config: ProxyConfig, port: int = 0) -> None:
        if not 0 <= port <= 65_535:  # uvloop would wrap it around
            raise ValueError(f"The port must be from 0 to 65535, not {port}.")
        self.config, self._port = config, port
        self.records = Records(config.records)
        self.router = Router(len(config.replicas), config.routing, imbalance=config.imbalance)
        settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(Settings)}
        self.sync = Sync(config.replicas, config.token_for, **settings)

    async def __aenter__(self) -> Self:
        sync, config = self.sync, self.config
        sync.start(self._note)
        self.fleet, self.broadcast = sync.fleet, sync.broadcast
        self.rollout_watcher = RolloutWatcher(sync, config, self.records)
        self._forwarder = Forwarder(sync, self.router, self.records)
        app = Routes(sync, self.records).app(self._forwarder, config.max_body_bytes)
        # With handler_cancellation a client's disconnect reaches the replica, which then stops.
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.2)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096).start()
        except OSError:
            await self.__aexit__()
            raise
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        if config.replicas_file:
            self.fleet.repeat(Roster(config.replicas_file, sync).add_newcomers, config.poll_s)
        self.fleet.repeat(self._flush, 1.0)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()
        await self.sync.close()
        await self._flush()

    def __enter__(self) -> Self:
        started: Future[None] = Future()

        async def serve() -> None:
            try:
                async with self:
                    await self.sync.watcher.first_look()
                    started.set_result(None)
                    await asyncio.wrap_future(self._stop)
            except Exception as error:
                started.set_exception(error)

        self._stop: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        self._thread.start()
        try:
            started.result()
        except BaseException:  # such as Ctrl-C, which must not leave the port taken
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set_result(None)
        self._thread.join()

    def _note(self, event: Event) -> None:
        self.records.add("sync", event)
        if event["event"] == "up":
            self.rollout_watcher.watch(self.fleet.replicas[event["replica"]])
            sizes = [info.get("cache_config", "block_size") for info in self.fleet.info.values()]
            self.router.block_size = min(size or 16 for size in sizes)
            self.router.replicas = len(self.fleet.replicas)
            self.router.forget(event["replica"])  # its cache may be gone

    async def _flush(self) -> None:
        self._forwarder.abandoned.report()
        self.records.flush()
