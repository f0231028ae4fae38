"""The two places where an option plugs in. Each class here is the interface, and what happens without the option."""

from collections.abc import Iterable, Reversible

from .fleet import Fleet
from .paths import FreshPaths
from .replica import Replica
from .versions import Copy, Version


class Delivery:
    """How a version's files reach the replicas. Here a shared mount carries them; `courier._Direct` sends them."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._paths = fleet, FreshPaths()

    async def pack(self, name: str, path: str, serial: int) -> Version:
        """A version whose files stay as they are until `release`. Raises OSError if they cannot be had."""
        held = [root for replica in self._fleet.replicas for root in replica.adapters.values()]
        return Version(name, await self._paths.for_load(path, held), serial)

    def release(self, version: Version) -> None:
        self._paths.release(version.path)

    def courier(self, replica: Replica) -> object:
        """None, or what the replica's `Installer` asks before each load: `await courier._carry(version)` is a path."""

    async def check(self, replica: Replica) -> None:
        """Raises Misconfigured if files cannot reach this replica."""

    async def sweep(self, replica: Replica, live: Iterable[Version]) -> None:
        """Remove the files that the replica is done with."""


class PolicyCheck:
    """Whether a replica applies what it has loaded. Here its word is taken; `Inspector` puts it to the test."""

    async def prepare(self, replica: Replica) -> None:
        """Called before a replica is let in."""

    async def check(self, version: Version, replica: Replica, copy: Copy) -> None:
        """Called once a copy is loaded. The copy then serves, unless this has barred it."""

    def warn_if_inert(self, live: Reversible[Version]) -> None:
        """Called once one of the trainer's versions is published."""
