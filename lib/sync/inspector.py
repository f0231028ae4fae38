"""Runs the policy check after each load, and acts on what it finds."""

import asyncio
import time
from collections.abc import Reversible

from . import policy
from .fleet import Fleet
from .pause import Pause
from .replica import Replica, Trouble
from .versions import Copy, Version

INERT_VERSIONS_BEFORE_WARNING = 5


class Inspector:
    def __init__(self, fleet: Fleet, pause: Pause, retry_s: float) -> None:
        self._fleet, self._pause, self._retry_s = fleet, pause, retry_s
        self._caught: set[Replica] = set()  # barred before, and no adapter has had an effect there since
        self._inert_versions = 0

    async def check(self, version: Version, replica: Replica, copy: Copy) -> None:
        """May bar this copy, or another of the same version for which this one is the witness."""
        await self._fleet.until(lambda: not (self._pause.active and replica.paused), None)
        copy.probe = await self._probe(version, replica)
        self._fleet.changed()
        for suspect, verdict in policy.judge(_probes(version)).items():
            if verdict.sure:
                self._bar(version, suspect, verdict.reason)
            elif copy.probe:
                warning = f"with {version.name} {verdict.reason}"
                self._fleet.event("warning", suspect, name=version.name, warning=warning)
        if copy.probe and copy.probe.gap > 0:
            self._caught.discard(replica)
        elif copy.probe:  # either untrained or wrong: hear the others first, if they are about to answer
            copies = version.copies.values()
            await self._fleet.until(lambda: all(c.probe for c in copies if c.state == "checking"), policy.TIMEOUT_S)
            # One that was caught needs no new witness: barring it made the others busy, and slow to answer.
            untrained = any(probe.gap == 0 and r not in self._caught for r, probe in _probes(version).items())
            if replica in self._caught and not untrained:
                self._bar(version, replica, "again answers exactly as the base model")

    def warn_if_inert(self, live: Reversible[Version]) -> None:
        """With no witness nothing is sure, but an adapter that never has an effect anywhere is worth a word."""
        newest = next(filter(None, map(_probes, reversed(live))), None)
        inert = newest and all(probe.gap == 0 for probe in newest.values())
        self._inert_versions = self._inert_versions + 1 if inert else 0
        if self._inert_versions == INERT_VERSIONS_BEFORE_WARNING:
            self._fleet.event(
                "warning",
                warning=f"{self._inert_versions} versions in a row answer exactly as the base model on every replica: "
                "either no reward has varied yet, or the adapter's tensor names do not match the served model",
            )

    async def _probe(self, version: Version, replica: Replica) -> policy.Probe | None:
        dtype = str(self._fleet.info[replica].get("model_config", "dtype"))
        deadline = time.monotonic() + policy.TIMEOUT_S
        while True:
            try:
                return await policy.probe(replica, version.name, dtype)
            except Trouble as trouble:
                if trouble.status == 400 or time.monotonic() > deadline:
                    self._fleet.event("warning", replica, warning=f"serves {version.name} unchecked: {trouble}")
                    return None
                await asyncio.sleep(self._retry_s)

    def _bar(self, version: Version, replica: Replica, reason: str) -> None:
        self._caught.add(replica)
        if version.copies[replica].state != "barred":
            version.copies[replica].state = "barred"
            replica.interrupt(version.name)
            warning = f"with {version.name} {reason}. It gets none of that version's rollouts."
            self._fleet.event("barred", replica, name=version.name, warning=warning)


def _probes(version: Version) -> dict[Replica, policy.Probe]:
    return {replica: copy.probe for replica, copy in version.copies.items() if copy.probe}
