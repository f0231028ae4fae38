"""Which versions are live, and the work of getting each onto every replica."""

import asyncio
import contextlib
import itertools
import time
from typing import NoReturn

from .courier import Courier
from .fleet import Fleet
from .inspector import Inspector
from .install import Installer, LoadError
from .parcel import Parcel
from .paths import FreshPaths
from .pause import Pause
from .replica import Replica, Trouble
from .versions import Copy, CopyState, Retired, Version, is_eval

RETIRED_NAMES_KEPT = 10_000
UNLOAD_WAIT_S = 2.0


class Broadcast:
    """Makes a version live with `load`, and retires it with `unload`.

    Each copy has one task, which retries until it succeeds or the version goes. A broadcast, a slow
    mount's catching up and a restarted replica's refill are all that task, and differ only in who
    waits for it. Only this class writes `live` and `retired`, or adds and removes copies.

    With the receivers' `secret`, adapters are delivered directly. Without it, every replica must see their paths.
    """

    def __init__(
        self,
        fleet: Fleet,
        pause: Pause,
        *,
        load_timeout_s: float = 300.0,
        grace_s: float = 10.0,
        retry_s: float = 0.25,
        check_policy: bool = True,
        secret: str | None = None,
    ) -> None:
        self._fleet, self._pause, self._secret = fleet, pause, secret
        self._load_timeout_s, self._grace_s, self._retry_s = load_timeout_s, grace_s, retry_s
        self._inspector = Inspector(fleet, pause, retry_s) if check_policy else None
        self._installers: dict[Replica, Installer] = {}
        self._paths = FreshPaths()
        self._serials = itertools.count(1)
        self.live: dict[str, Version] = {}  # oldest first
        self.retired: dict[str, Retired] = {}

    async def load(self, name: str, path: str) -> Version:
        """Returns once every replica that is up serves it, or some do and the grace is over."""
        version = await self._new_version(name, path)
        self._drop(name)
        self.retired.pop(name, None)
        behind = self._behind()
        self.live[name] = version
        for replica in self._fleet.replicas:
            replica.interrupt(name)  # these run on the name's old weights
            self.catch_up(replica)

        await self._fleet.until(lambda: version.holders() or self._failure(version), self._load_timeout_s)
        if version.holders():
            await self._fleet.until(lambda: self._settled(version, behind) or self._failure(version), self._grace_s)
        if failure := self._failure(version):
            await self._undo(version, failure, permanent=True)
        if not version.holders():
            late = f"no replica loaded it in {self._load_timeout_s:g} s: {self._why(version)}"
            await self._undo(version, late, permanent=False)
        self._announce(version)
        return version

    async def unload(self, name: str) -> bool:
        """Returns whether the name was known."""
        listed = any(name in replica.adapters for replica in self._fleet.replicas)
        if name not in self.live and not listed:
            return False
        await self._retire(name, Retired.UNLOADED)
        self._fleet.event("unloaded", name=name)
        return True

    async def reconcile(self, replica: Replica) -> None:
        """Compare what a replica lists with what it should hold, and mend the difference."""
        # Taken first, because a list says nothing of a load that ended after it was asked for.
        believed = {v: v.copies[replica] for v in self.live.values() if replica in v.holders()}
        listed = await replica.list_models()
        for version, copy in believed.items():
            if version.name not in listed and version.copies.get(replica) is copy:
                self.lost(version, replica)
        self.catch_up(replica)
        if not self._installer(replica).turn.locked():
            for name in listed.keys() & self.retired.keys():
                self._fleet.spawn(self._unload_one(replica, name))

    async def check_receiver(self, replica: Replica) -> None:
        """Raises Misconfigured if deliveries cannot reach this replica."""
        if courier := self._installer(replica).courier:
            await courier.check()

    async def sweep(self, replica: Replica) -> None:
        """Remove the delivered files that the replica is done with."""
        if courier := self._installer(replica).courier:
            await courier.sweep({version.parcel.id for version in self.live.values() if version.parcel})

    def catch_up(self, replica: Replica) -> None:
        """Start a copy of each live version that the replica has none of."""
        for version in reversed(self.live.values()):  # newest first: that is what rollouts name
            if replica.up and replica not in version.copies:
                copy = version.copies[replica] = Copy()
                copy.task = self._fleet.spawn(self._install(version, replica, copy))

    def lost(self, version: Version, replica: Replica) -> None:
        """The replica turns out not to hold a version that it acknowledged, as after a restart."""
        if replica in version.holders():
            version.copies.pop(replica).stop()
            self._fleet.event("lost", replica, name=version.name)

    def suspend(self, replica: Replica) -> None:
        """Stop working on a replica that has been set aside. `catch_up` takes it up again."""
        for version in self.live.values():
            copy = version.copies.get(replica)
            if copy and copy.state not in (CopyState.SERVING, CopyState.BARRED):
                version.copies.pop(replica).stop()

    async def _new_version(self, name: str, path: str) -> Version:
        if not self._secret:
            held = [root for replica in self._fleet.replicas for root in replica.adapters.values()]
            return Version(name, await self._paths.for_load(path, held), next(self._serials))
        version = Version(name, path, next(self._serials))
        try:
            version.parcel = await asyncio.to_thread(Parcel, path)
        except OSError as error:
            await self._undo(version, str(error), permanent=True)
        return version

    def _installer(self, replica: Replica) -> Installer:
        if replica not in self._installers:
            courier = Courier(replica, self._secret, self._fleet.replicas) if self._secret else None
            self._installers[replica] = Installer(replica, courier)
        return self._installers[replica]

    async def _install(self, version: Version, replica: Replica, copy: Copy) -> None:
        """A copy's task."""
        name, started = version.name, time.monotonic()
        while True:
            with self._fleet.surviving():
                await self._try_load(version, replica, copy)
            if copy.state != CopyState.LOADING:
                break
            await asyncio.sleep(self._retry_s)
        if copy.state == CopyState.REFUSED:
            self._fleet.event("refused", name=name, warning=f"{name}: {copy.error}")
            return
        details = {"retried_for": copy.error} if copy.tries > 1 else {}
        self._fleet.event("loaded", replica, name=name, tries=copy.tries, seconds=_since(started), **details)
        if self._inspector:
            with self._fleet.surviving():
                await self._inspector.check(version, replica, copy)
        if copy.state == CopyState.CHECKING:
            copy.become(CopyState.SERVING)
            self._fleet.event("serving", replica, name=name, gap=copy.probe and copy.probe.gap)

    async def _try_load(self, version: Version, replica: Replica, copy: Copy) -> None:
        installer = self._installer(replica)
        copy.tries += 1
        try:
            async with installer.turn, self._pause.if_required(replica):
                await installer.load(version)
        except Trouble as trouble:
            copy.error = str(trouble)
        except LoadError as error:
            copy.error = str(error)
            copy.become(CopyState.REFUSED)
        else:
            copy.become(CopyState.CHECKING)

    def _trainers(self) -> list[Version]:
        return [version for name, version in self.live.items() if not is_eval(name)]

    def _behind(self) -> set[Replica]:
        """Those still short of an earlier version. Waiting for them would slow every sync."""
        return {
            replica
            for version in self._trainers()
            for replica, copy in version.copies.items()
            if not copy.loaded and copy.tries > 1
        }

    def _settled(self, version: Version, behind: set[Replica]) -> bool:
        """Whether no copy is left that is worth waiting for."""
        loading = version.replicas_in(CopyState.LOADING)
        checking = version.replicas_in(CopyState.CHECKING)
        # A paused replica cannot answer the policy check, so that is left until the resume.
        return behind.issuperset(loading) and (self._pause.active or not checking)

    def _failure(self, version: Version) -> str | None:
        """Why the load can never succeed, if that is known."""
        replicas = self._fleet.replicas
        if self.live.get(version.name) is not version:
            return "it was unloaded or loaded again meanwhile"
        if replicas and all(replica.unusable for replica in replicas):
            return self._why(version)
        if refusers := version.replicas_in(CopyState.REFUSED):
            return version.copies[refusers[0]].error
        return None

    def _lacking(self, version: Version) -> list[Replica]:
        return [replica for replica in self._fleet.replicas if replica not in version.holders()]

    def _why(self, version: Version) -> str:
        reasons = []
        for replica in self._lacking(version):
            copy = version.copies.get(replica)
            reasons.append(f"{replica}: {copy.error if copy else replica.why_down}")
        return "; ".join(reasons)

    def _announce(self, version: Version) -> None:
        name, seconds = version.name, _since(version.started)
        lacking = [replica.index for replica in self._lacking(version)]
        warning = f"{name} is live without {self._why(version)}" if lacking else ""
        self._fleet.event("published", name=name, seconds=seconds, lacking=lacking, warning=warning)
        if self._inspector and not is_eval(name):
            self._inspector.warn_if_inert(self._trainers())

    async def _undo(self, version: Version, reason: str, permanent: bool) -> NoReturn:
        name = version.name
        if self.live.get(name) is version:
            await self._retire(name, Retired.UNDONE)
        message = f"Loading {name} failed: {reason}"
        self._fleet.event("failed", name=name, seconds=_since(version.started), warning=message)
        raise LoadError(message, permanent)

    def _drop(self, name: str) -> None:
        if version := self.live.pop(name, None):
            for copy in version.copies.values():
                copy.stop()
            version.copies.clear()
            if version.parcel:
                version.parcel.close()
            else:
                self._paths.release(version.path)
            self._fleet.changed()

    async def _retire(self, name: str, how: Retired) -> None:
        self._drop(name)
        self.retired[name] = how
        if len(self.retired) > RETIRED_NAMES_KEPT:
            del self.retired[next(iter(self.retired))]
        unloads = [self._fleet.spawn(self._unload_one(replica, name)) for replica in self._fleet.up]
        if unloads:
            await asyncio.wait(unloads, timeout=UNLOAD_WAIT_S)

    async def _unload_one(self, replica: Replica, name: str) -> None:
        installer = self._installer(replica)
        # After any failure, `reconcile` tries again for as long as the name is listed.
        with self._fleet.surviving(), contextlib.suppress(Trouble):
            async with installer.turn:
                if name not in self.live:
                    await installer.unload(name)


def _since(started: float) -> float:
    return round(time.monotonic() - started, 4)
