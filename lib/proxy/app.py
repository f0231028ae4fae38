"""Puts the proxy's parts together, and starts and stops them."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Self

from aiohttp import web

from ..sync import Broadcast, Fleet, Pause, Replica
from ..sync.courier import secret_for
from ..sync.replica import new_session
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

    async def __aenter__(self) -> Self:
        self._assemble()
        routes = Routes(self.fleet, self.broadcast, self.pause, self.watcher, self.records)
        app = routes.app(self._forwarder, self.config.max_body_bytes)
        # With handler_cancellation a client's disconnect reaches the replica, which then stops.
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.2)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096).start()
        except OSError:
            await self.__aexit__()
            raise
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        for replica in self.fleet.replicas:
            self.fleet.spawn(self.watcher.watch(replica))
        if path := self.config.replicas_file:
            roster = Roster(path, self.config, self.fleet)
            self.fleet.spawn(self.fleet.repeat(self._add_newcomers, self.config.poll_s, roster))
        self.fleet.spawn(self.fleet.repeat(self._flush, 1.0))
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.pause.active:
            await self.pause.resume()
        await self._runner.cleanup()
        await self.fleet.close()
        await self._session.close()
        await self._flush()

    def __enter__(self) -> Self:
        started: Future[None] = Future()

        async def serve() -> None:
            try:
                async with self:
                    await self.watcher.first_look()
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

    def _assemble(self) -> None:
        config, router, records = self.config, self.router, self.records
        self._session = new_session()
        self.fleet = Fleet([], records.event)
        self.pause = Pause(self.fleet, config.sync == "overlap", config.pause_lease_s)
        self.broadcast = Broadcast(
            self.fleet,
            self.pause,
            load_timeout_s=config.load_timeout_s,
            grace_s=config.grace_s,
            retry_s=config.retry_s,
            check_policy=config.check_policy,
            secret=secret_for(config.transport),
        )
        for url in config.replicas:  # before the watcher is made, so that /health waits for these
            self._add_replica(url)
        self.watcher = RolloutWatcher(config, self.fleet, self.broadcast, self.pause, router, records)
        self.pool = self.watcher  # its earlier name
        self._forwarder = Forwarder(self.fleet, self.broadcast, router, records)

    def _add_replica(self, url: str) -> Replica:
        replicas = self.fleet.replicas
        replica = Replica(len(replicas), url, self._session, self.config.token_for(url))
        replicas.append(replica)
        self.router.replicas = len(replicas)
        return replica

    async def _add_newcomers(self, roster: Roster) -> None:
        for url in roster.newcomers():
            replica = self._add_replica(url)
            self.fleet.spawn(self.watcher.watch(replica))
            self.fleet.event("joined", replica, url=url)

    async def _flush(self) -> None:
        self._forwarder.abandoned.report()
        self.records.flush()
