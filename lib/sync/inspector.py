"""Runs the policy check after each load, and acts on what it finds."""

import asyncio
import time
from collections.abc import Reversible

from . import policy
from .fleet import Fleet
from .pause import Pause
from .replica import Replica, Trouble
from .versions import Copy, CopyState, Version

INERT_VERSIONS_BEFORE_WARNING = 5


class Inspector:
    """Probes each new copy, compares it with the version's others, and bars those that lie."""

    def __init__(self, fleet: Fleet, pause: Pause, retry_s: float) -> None:
        self._fleet, self._pause, self._retry_s = fleet, pause, retry_s
        self._caught: set[Replica] = set()  # barred, and no adapter has had an effect there since
        self._inert_versions = 0

    async def check(self, version: Version, replica: Replica, copy: Copy) -> None:
        """May bar this copy, or another of the same version for which this one is the witness."""
        await self._fleet.until(lambda: not (self._pause.active and replica.paused), None)
        copy.probe = await self._probe(version, replica)
        self._fleet.changed()
        if copy.probe is None:
            return
        for suspect, verdict in policy.judge(_probes(version)).items():
            if verdict.sure:
                self._bar(version, suspect, verdict.reason)
            else:
                warning = f"with {version.name} {verdict.reason}"
                self._fleet.event("warning", suspect, name=version.name, warning=warning)
        if copy.probe.gap > 0:
            self._caught.discard(replica)
        else:
            await self._hear_the_others(version, replica)

    def warn_if_inert(self, live: Reversible[Version]) -> None:
        """With no witness nothing is sure, but adapters with no effect deserve a word."""
        probed = (probes for probes in map(_probes, reversed(live)) if probes)
        newest_gaps = {probe.gap for probe in next(probed, {}).values()}
        self._inert_versions = self._inert_versions + 1 if newest_gaps == {0} else 0
        if self._inert_versions == INERT_VERSIONS_BEFORE_WARNING:
            warning = (
                f"{self._inert_versions} versions in a row answer exactly as the base model on "
                "every replica: either no reward has varied yet, or the adapter's tensor names do "
                "not match the served model"
            )
            self._fleet.event("warning", warning=warning)

    async def _hear_the_others(self, version: Version, replica: Replica) -> None:
        """The adapter has no effect here, so either it is untrained or the replica lies."""

        def all_probed() -> bool:
            return _probes(version).keys() >= set(version.replicas_in(CopyState.CHECKING))

        await self._fleet.until(all_probed, policy.TIMEOUT_S)
        # One caught before needs no new witness: barring it made the others busy, and slow.
        no_effect = {other for other, probe in _probes(version).items() if probe.gap == 0}
        if no_effect <= self._caught:
            self._bar(version, replica, "again answers exactly as the base model")

    async def _probe(self, version: Version, replica: Replica) -> policy.Probe | None:
        dtype = str(self._fleet.info[replica].get("model_config", "dtype"))
        deadline = time.monotonic() + policy.TIMEOUT_S
        while True:
            try:
                return await policy.probe(replica, version.name, dtype)
            except Trouble as trouble:
                if replica.paused or replica.loading:  # another sync holds up the engine
                    deadline = time.monotonic() + policy.TIMEOUT_S
                if trouble.status == 400 or time.monotonic() > deadline:
                    warning = f"serves {version.name} unchecked: {trouble}"
                    self._fleet.event("warning", replica, warning=warning)
                    return None
                await asyncio.sleep(self._retry_s)

    def _bar(self, version: Version, replica: Replica, reason: str) -> None:
        self._caught.add(replica)
        copy = version.copies[replica]
        if copy.state != CopyState.BARRED:
            copy.become(CopyState.BARRED)
            replica.interrupt(version.name)
            warning = f"with {version.name} {reason}. It gets none of that version's rollouts."
            self._fleet.event("barred", replica, name=version.name, warning=warning)


def _probes(version: Version) -> dict[Replica, policy.Probe]:
    return {replica: copy.probe for replica, copy in version.copies.items() if copy.probe}
