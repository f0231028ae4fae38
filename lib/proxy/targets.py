"""Which weights answer for a model's name, and which replicas may be asked."""

from typing import NamedTuple

from ..sync import Broadcast, Fleet, Replica
from ..sync.versions import Retired, Version, supersedes


class Target(NamedTuple):
    """`version` is None for the base model, and for an adapter that this proxy did not load."""

    model: str | None
    version: Version | None
    replicas: list[Replica]


class Targets:
    """Where the invariant is kept: a live version's replicas are its `servers()` and no others."""

    def __init__(self, fleet: Fleet, broadcast: Broadcast) -> None:
        self._fleet, self._broadcast = fleet, broadcast

    def find(self, model: str | None) -> Target:
        if not model:
            return Target(model, None, self._fleet.up)
        if version := self._broadcast.live.get(model):
            return Target(model, version, version.servers())
        if model not in self._broadcast.retired:
            holders = [replica for replica in self._fleet.up if model in replica.listed]
            return Target(model, None, holders)
        # A retry outlasted its version. TRL drops the sample as stale, but an error ends the run.
        for version in self._substitutes(model):
            if servers := version.servers():
                return Target(version.name, version, servers)
        return Target(model, None, [])

    def known(self, model: str | None) -> bool:
        """Whether a replica may serve this name soon, if none does now."""
        if model in self._broadcast.retired:
            return bool(self._substitutes(model))
        if model in self._broadcast.live:
            return True
        return any(model in replica.listed for replica in self._fleet.replicas)

    def surely_unknown(self, model: str | None) -> bool:
        """A replica that has never listed its models may hold any name from before this proxy."""
        unheard = any(not replica.listed for replica in self._fleet.replicas)
        may_be_held = unheard and model not in self._broadcast.retired
        return bool(self._fleet.up) and not self.known(model) and not may_be_held

    def _substitutes(self, retired: str) -> list[Version]:
        """Newest first."""
        if self._broadcast.retired[retired] == Retired.UNDONE:
            return []
        return [v for v in reversed(self._broadcast.live.values()) if supersedes(v.name, retired)]
