"""Which versions are live, and the work of getting each onto every replica.

Each (version, replica) pair has one task that retries until it succeeds or the version goes. A broadcast, a slow
mount's catching up and a restarted replica's refill are all that same task; they differ only in who waits for it.
"""

import asyncio
import contextlib
import itertools
import time

from .fleet import Fleet
from .inspector import Inspector
from .install import Installer, LoadError
from .paths import FreshPaths
from .pause import Pause
from .replica import Replica, Trouble
from .versions import Copy, Version

RETIRED_NAMES_KEPT = 10_000
UNLOAD_WAIT_S = 2.0


class Broadcast:
    def __init__(
        self, fleet: Fleet, pause: Pause, *, load_timeout_s: float, grace_s: float, retry_s: float, check_policy: bool
    ) -> None:
        self._fleet, self._pause = fleet, pause
        self._load_timeout_s, self._grace_s, self._retry_s = load_timeout_s, grace_s, retry_s
        self._inspector = Inspector(fleet, pause, retry_s) if check_policy else None
        self.live: dict[str, Version] = {}  # oldest first
        self.retired: dict[str, bool] = {}  # True if the trainer unloaded the name, False if its load was undone
        self._installers: dict[Replica, Installer] = {}
        self._paths = FreshPaths()
        self._serials = itertools.count(1)

    async def load(self, name: str, path: str) -> Version:
        """Returns once every replica that is up serves the version, or some do and the grace period is over."""
        held = [str(card.get("root")) for r in self._fleet.replicas for card in r.listed.values() if card.get("parent")]
        version = Version(name, await self._paths.for_load(path, held), next(self._serials))
        self._drop(name)
        self.retired.pop(name, None)
        # A replica still short of an earlier version has a broken mount. Waiting for it would slow every sync.
        behind = {r for v in self.live.values() for r, copy in v.copies.items() if not copy.loaded and copy.tries > 1}
        self.live[name] = version
        for replica in self._fleet.replicas:
            replica.interrupt(name)  # these run on the name's old weights
            self.catch_up(replica)

        def loaded() -> bool:
            return any(copy.loaded for copy in version.copies.values())

        def settled() -> bool:
            # A paused replica cannot answer the policy check, so that is left until the resume.
            unsettled = ("loading",) if self._pause.active else ("loading", "checking")
            return not any(c.state in unsettled and (c.loaded or r not in behind) for r, c in version.copies.items())

        await self._fleet.until(lambda: loaded() or self._failure(version), self._load_timeout_s)
        if loaded():
            await self._fleet.until(lambda: settled() or self._failure(version), self._grace_s)
        elif not self._failure(version):
            await self._undo(
                version, f"no replica loaded it in {self._load_timeout_s:g} s: {self._why(version)}", False
            )
        if failure := self._failure(version):
            await self._undo(version, failure, True)
        lacking = [r.index for r in self._fleet.replicas if r not in version.copies or not version.copies[r].loaded]
        warning = f"{name} is live without {self._why(version)}" if lacking else ""
        self._fleet.event("published", name=name, seconds=_since(version), lacking=lacking, warning=warning)
        if self._inspector:
            self._inspector.warn_if_inert(self.live.values())
        return version

    async def unload(self, name: str) -> bool:
        """Returns whether the name was known."""
        if name not in self.live and not any(r.listed.get(name, {}).get("parent") for r in self._fleet.replicas):
            return False
        await self._retire(name, by_trainer=True)
        self._fleet.event("unloaded", name=name)
        return True

    async def reconcile(self, replica: Replica) -> None:
        """Compare what a replica lists with what it should hold, and start what mends the difference."""
        believed = [(v, copy) for v in self.live.values() if (copy := v.copies.get(replica)) and copy.loaded]
        listed = await replica.list_models()
        for version, copy in believed:
            if version.name not in listed and version.copies.get(replica) is copy:
                self.lost(version, replica)
        self.catch_up(replica)
        if not self._installer(replica).turn.locked():
            for name in listed.keys() & self.retired.keys():
                self._fleet.spawn(self._unload_one(replica, name))

    def catch_up(self, replica: Replica) -> None:
        for version in reversed(self.live.values()):  # newest first: that is what rollouts name
            if replica.up and replica not in version.copies:
                self._start(version, replica)

    def lost(self, version: Version, replica: Replica) -> None:
        """The replica turns out not to hold a version that it acknowledged, as after a restart."""
        if (copy := version.copies.get(replica)) and copy.loaded:
            version.copies.pop(replica).stop()
            self._fleet.event("lost", replica, name=version.name)

    def suspend(self, replica: Replica) -> None:
        """Stop working on a replica that has been set aside. `catch_up` takes it up again."""
        for version in self.live.values():
            if (copy := version.copies.get(replica)) and copy.state not in ("serving", "barred"):
                version.copies.pop(replica).stop()

    def _installer(self, replica: Replica) -> Installer:
        if replica not in self._installers:
            self._installers[replica] = Installer(replica)
        return self._installers[replica]

    def _start(self, version: Version, replica: Replica) -> None:
        copy = version.copies[replica] = Copy()
        copy.task = self._fleet.spawn(self._install(version, replica, copy))

    async def _install(self, version: Version, replica: Replica, copy: Copy) -> None:
        installer, started = self._installer(replica), time.monotonic()
        while copy.state == "loading":
            copy.tries += 1
            try:
                async with installer.turn, self._pause.if_required(replica):
                    await installer.load(version)
                copy.state = "checking"
            except Trouble as trouble:
                copy.error = str(trouble)
                await asyncio.sleep(self._retry_s)
            except LoadError as error:
                copy.state, copy.error = "refused", str(error)
                self._fleet.event("refused", name=version.name, warning=f"{version.name}: {error}")
                return
        seconds = round(time.monotonic() - started, 4)
        retried_for = {"retried_for": copy.error} if copy.tries > 1 else {}
        self._fleet.event("loaded", replica, name=version.name, tries=copy.tries, seconds=seconds, **retried_for)
        if self._inspector:
            await self._inspector.check(version, replica, copy)
        if copy.state == "checking":
            copy.state = "serving"
            self._fleet.event("serving", replica, name=version.name, gap=copy.probe and copy.probe.gap)

    def _failure(self, version: Version) -> str | None:
        """Why the load can never succeed, if that is known."""
        if self.live.get(version.name) is not version:
            return "it was unloaded or loaded again meanwhile"
        if self._fleet.replicas and all(replica.unusable for replica in self._fleet.replicas):
            return self._why(version)
        return next((copy.error for copy in version.copies.values() if copy.state == "refused"), None)

    def _why(self, version: Version) -> str:
        copies = {replica: version.copies.get(replica) for replica in self._fleet.replicas}
        return "; ".join(f"{r}: {c.error if c else r.why_down}" for r, c in copies.items() if not (c and c.loaded))

    async def _undo(self, version: Version, reason: str, permanent: bool) -> None:
        if self.live.get(version.name) is version:
            await self._retire(version.name, by_trainer=False)
        message = f"Loading {version.name} failed: {reason}"
        self._fleet.event("failed", name=version.name, seconds=_since(version), warning=message)
        raise LoadError(message, permanent)

    def _drop(self, name: str) -> None:
        if version := self.live.pop(name, None):
            for copy in version.copies.values():
                copy.stop()
            version.copies.clear()
            self._paths.release(version.path)
            self._fleet.changed()

    async def _retire(self, name: str, by_trainer: bool) -> None:
        self._drop(name)
        self.retired[name] = by_trainer
        if len(self.retired) > RETIRED_NAMES_KEPT:
            del self.retired[next(iter(self.retired))]
        if tasks := [self._fleet.spawn(self._unload_one(replica, name)) for replica in self._fleet.up]:
            await asyncio.wait(tasks, timeout=UNLOAD_WAIT_S)

    async def _unload_one(self, replica: Replica, name: str) -> None:
        installer = self._installer(replica)
        with contextlib.suppress(Trouble):  # `reconcile` tries again for as long as the name is listed
            async with installer.turn:
                if name not in self.live:
                    await installer.unload(name)


def _since(version: Version) -> float:
    return round(time.monotonic() - version.started, 4)
