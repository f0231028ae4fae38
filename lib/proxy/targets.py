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
    for version in candidates(sync, model):
        if servers := version.servers():
            return Target(version.name, version, servers)
    return Target(model, None, [replica for replica in sync.fleet.up if replica.is_base(model)])


def is_coming(sync: Sync, model: str | None) -> bool:
    """Whether a replica may serve this name soon, if none does now."""
    hopeless = all(version.barred_everywhere for version in candidates(sync, model))
    return bool(sync.fleet.up) and not hopeless


def candidates(sync: Sync, model: str | None) -> list[Version]:
    live, name = sync.broadcast.live, model or ""
    if name in sync.broadcast.unloaded:
        # A retry outlasted its version. TRL drops the sample as stale, but an error ends the run.
        return [version for version in reversed(live.values()) if supersedes(version.name, name)]
    return [live[name]] if name in live else []
