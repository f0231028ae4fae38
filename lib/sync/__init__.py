"""Keeps every replica's adapters in step with the trainer's. Imports nothing from outside itself.

The invariant: a rollout gets the weights that its own client last loaded under that name, or an
error that names the cause.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from .broadcast import Broadcast
from .checks import Misconfigured, check_token, check_urls
from .courier import Direct, secret_for
from .delivery import SharedFolder
from .fleet import Event, Fleet
from .install import LoadError
from .pause import Pause
from .replica import Replica, new_session
from .settings import Expected, Settings
from .versions import lora_rank_limit, slots_needed
from .watch import Watcher

__all__ = ["Expected", "LoadError", "Misconfigured", "Sync", "lora_rank_limit", "slots_needed"]

Token = str | Callable[[str], str | None] | None  # for every replica, or by its URL


class Sync:
    """The sync with no proxy, for a program that sends its own rollouts.

        async with Sync(["http://node1:8000", "http://node2:8000"]) as sync:
            await sync.load("v1", "/shared/v1")
            url = sync.servers("v1")[0]

    Entering raises Misconfigured if a replica has the wrong flags. Inside, any that comes back
    empty is refilled. `more` are other `Settings`, such as `transport`.
    """

    def __init__(self, urls: Sequence[str], token: Token = None, expected: Expected | None = None, **more: Any) -> None:
        check_urls(urls)
        self._urls = urls
        self._token_for = token if callable(token) else lambda url: check_token(token, url)
        for url in urls:
            self._token_for(url)
        self.settings = Settings(expected=expected or Expected(), **more)
        self._secret = secret_for(self.settings.transport)

    async def __aenter__(self) -> Self:
        if not self._urls:
            raise ValueError("Give a list of one or more replicas' URLs.")
        self.start(record=lambda event: None)  # warnings are logged in any case
        try:
            await self.watcher.first_look()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def start(self, record: Callable[[Event], None]) -> None:
        """Begin to watch the replicas, and wait for none. `record` is given every event."""
        self._session = new_session()
        self.fleet = Fleet(record)
        self.pause = Pause(self.fleet, self.settings)
        self._delivery = Direct(self.fleet, self._secret) if self._secret else SharedFolder()
        self.broadcast = Broadcast(self.fleet, self.pause, self._delivery, self.settings)
        self.watcher = Watcher(self.fleet, self.broadcast, self.pause, self.settings)
        for url in self._urls:
            self.add(url, awaited=True)

    def add(self, url: str, awaited: bool = False) -> Replica:
        """One more replica. It gets the live versions once it has passed the start-up checks."""
        replica = Replica(len(self.fleet.replicas), url, self._session, self._token_for(url))
        self.fleet.replicas.append(replica)
        self.watcher.watch(replica, awaited)
        return replica

    async def close(self) -> None:
        if self.pause.active:
            await self.pause.resume()
        await self.broadcast.close()
        await self._delivery.close()
        await self._session.close()

    async def load(self, name: str, path: str) -> None:
        """Make a version live, or raise LoadError. With a bucket, every replica must see `path`."""
        await self.broadcast.load(name, str(path))

    async def unload(self, name: str) -> bool:
        return await self.broadcast.unload(name)

    def servers(self, name: str) -> list[str]:
        """The URLs that may be sent this version's rollouts now. Ask again for each rollout."""
        version = self.broadcast.live.get(name)
        return [replica.url for replica in version.servers()] if version else []

    def model(self, name: str) -> str:
        """What a request to a replica must call this live version, with `private_names`."""
        return self.broadcast.live[name].model
