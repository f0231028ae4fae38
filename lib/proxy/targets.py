"""Which weights answer for a model's name. An adapter that this proxy did not load never does."""

from typing import NamedTuple

from ..sync import Sync
from ..sync.replica import Replica
from ..sync.versions import Version, supersedes


class Target(NamedTuple):
    """`version` is None for the base model, and for a name that nobody can serve."""

    model: str | None
    version: Version | None
    replicas: list[Replica]


def find(sync: Sync, model: str | None) -> Target:
    for version in _candidates(sync, model or ""):
        if servers := version.servers():
            return Target(version.name, version, servers)
    return Target(model, None, [replica for replica in sync.fleet.up if replica.is_base(model)])


def known(sync: Sync, model: str | None) -> bool:
    """Whether a replica may serve this name soon, if none does now."""
    is_base = any(replica.is_base(model) for replica in sync.fleet.replicas)
    return is_base or bool(_candidates(sync, model or ""))


def _candidates(sync: Sync, name: str) -> list[Version]:
    live = sync.broadcast.live
    if name in sync.broadcast.unloaded:
        # A retry outlasted its version. TRL drops the sample as stale, but an error ends the run.
        return [version for version in reversed(live.values()) if supersedes(version.name, name)]
    return [live[name]] if name in live else []
