"""Keeps every replica's adapters in step with the trainer's. Imports nothing from outside itself.

The invariant: a rollout for a live version goes only to a replica that acknowledged the latest load
of that name.
"""

import sys
from collections.abc import Sequence
from typing import Literal, Self

from . import courier, policy_check
from .broadcast import Broadcast
from .checks import Expected, Misconfigured, _header_safe, check_urls
from .fleet import Fleet
from .install import LoadError
from .pause import Pause
from .replica import Replica, new_session
from .versions import lora_rank_limit, slots_needed
from .watch import Watcher

__all__ = ["Expected", "LoadError", "Misconfigured", "Sync", "lora_rank_limit", "slots_needed"]
__all__ += ["Broadcast", "Fleet", "Pause", "Replica", "Watcher"]  # the parts, which the proxy is built from too


class Sync:
    """The sync with no proxy, for a program that sends its own rollouts.

        async with Sync(["http://node1:8000", "http://node2:8000"]) as sync:
            await sync.load("v1", "/shared/v1")
            url = sync.servers("v1")[0]

    Entering raises Misconfigured if a replica has the wrong flags. Inside, any that comes back empty is refilled.
    """

    def __init__(
        self,
        urls: Sequence[str],
        token: str | None = None,
        expected: Expected | None = None,
        transport: Literal["bucket", "direct"] = "bucket",
        load_timeout_s: float = 300.0,
    ) -> None:
        if isinstance(urls, str) or not urls:
            raise ValueError("Give a list of one or more replicas' URLs.")
        check_urls(urls)
        if not load_timeout_s > 0:
            raise ValueError(f"load_timeout_s must be above 0, not {load_timeout_s}.")
        self._urls, self._token = urls, token and _header_safe(token, "The token")
        self._expected, self._load_timeout_s = expected or Expected(), load_timeout_s
        self._secret = courier.secret_for(transport)

    async def __aenter__(self) -> Self:
        self._session = new_session()
        replicas = [Replica(i, url, self._session, self._token) for i, url in enumerate(self._urls)]
        self.fleet = Fleet(replicas, record=lambda event: None)  # warnings are logged in any case
        pause = Pause(self.fleet, overlap=True)
        self.broadcast = Broadcast(self.fleet, pause, load_timeout_s=self._load_timeout_s, secret=self._secret)
        watcher = Watcher(self.fleet, self.broadcast, pause, self._expected)
        for replica in replicas:
            self.fleet.spawn(watcher.watch(replica))
        try:
            await watcher.first_look()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.fleet.close()
        await self._session.close()

    async def load(self, name: str, path: str) -> None:
        """Make a version live, or raise LoadError. Unless the transport is direct, every replica must see `path`."""
        await self.broadcast.load(name, str(path))

    async def unload(self, name: str) -> bool:
        return await self.broadcast.unload(name)

    def servers(self, name: str) -> list[str]:
        """The URLs that may be sent this version's rollouts now. Ask again for each rollout."""
        version = self.broadcast.live.get(name)
        return [replica.url for replica in version.servers()] if version else []


# Modules' earlier names. They are here and not in ../moved.py, since this folder may be copied alone.
alone = sys.modules[f"{__name__}.alone"] = sys.modules[__name__]
policy = sys.modules[f"{__name__}.policy"] = policy_check
inspector = sys.modules[f"{__name__}.inspector"] = policy_check
parcel = sys.modules[f"{__name__}.parcel"] = courier
