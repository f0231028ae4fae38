"""The sync with no proxy, for a program that sends its own rollouts."""

from collections.abc import Sequence
from typing import Literal, Self

from .broadcast import Broadcast
from .checks import Expected
from .courier import secret_for
from .fleet import Fleet
from .pause import Pause
from .replica import Replica, new_session
from .watch import Watcher


class Sync:
    """Entering checks the replicas, and raises Misconfigured if one has the wrong flags.

        async with Sync(["http://node1:8000", "http://node2:8000"]) as sync:
            await sync.load("v1", "/shared/v1")
            url = sync.servers("v1")[0]

    Until the block ends, it watches the replicas and refills any that comes back empty.
    """

    def __init__(
        self,
        urls: Sequence[str],
        token: str | None = None,
        expected: Expected | None = None,
        transport: Literal["bucket", "direct"] = "bucket",
    ) -> None:
        if isinstance(urls, str) or not urls:
            raise ValueError("Give a list of one or more replicas' URLs.")
        self._urls, self._token, self._expected = urls, token, expected or Expected()
        self._secret = secret_for(transport)

    async def __aenter__(self) -> Self:
        self._session = new_session()
        replicas = [Replica(i, url, self._session, self._token) for i, url in enumerate(self._urls)]
        self.fleet = Fleet(replicas, record=lambda event: None)  # warnings are logged in any case
        pause = Pause(self.fleet, overlap=True)
        self.broadcast = Broadcast(self.fleet, pause, secret=self._secret)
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
