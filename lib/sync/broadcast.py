"""Which versions are live, and the work of getting each onto every replica."""

import asyncio
import contextlib
import functools
import itertools
import os
import time

from ._options import Delivery, PolicyCheck
from .courier import _Direct
from .fleet import Fleet
from .install import Installer, LoadError
from .pause import Pause
from .policy_check import Inspector
from .replica import Replica, Trouble
from .versions import Copy, CopyState, Retired, Version, _Latest, is_eval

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
        self._fleet, self._pause = fleet, pause
        self._load_timeout_s, self._grace_s, self._retry_s = load_timeout_s, grace_s, retry_s
        self._delivery = _Direct(fleet, secret) if secret else Delivery(fleet)
        self._policy_check = Inspector(fleet, pause, retry_s) if check_policy else PolicyCheck()
        self._installer = functools.cache(lambda replica: Installer(replica, self._delivery.courier(replica)))
        self._serials = itertools.count(1)
        self.live: dict[str, Version] = {}  # oldest first
        self.retired: dict[str, Retired] = _Latest(RETIRED_NAMES_KEPT)

    async def load(self, name: str, path: str) -> Version:
        """Returns once every replica that is up serves it, or some do and the grace is over.

        A load that fails or is cancelled is undone.
        """
        try:
            version = await self._delivery.pack(name, path, next(self._serials))
        except OSError as error:
            raise await self._undo(Version(name, path, serial=0), str(error)) from None
        cost = f". What {name} held before was unloaded for this, and must be loaded again" if self._knows(name) else ""
        self._drop(name)
        self.retired.pop(name, None)
        behind = self._behind()
        self.live[name] = version
        for replica in self._fleet.replicas:
            replica.interrupt(name)  # these run on the name's old weights
            self.catch_up(replica)

        try:
            await self._fleet.until(lambda: version.holders() or self._failure(version), self._load_timeout_s)
            if version.holders():
                await self._fleet.until(lambda: self._settled(version, behind) or self._failure(version), self._grace_s)
        except asyncio.CancelledError:
            await self._undo(version, "it was cancelled", cost)
            raise
        failure = self._failure(version)
        if failure or not version.holders():
            late = f"no replica loaded it in {self._load_timeout_s:g} s: {self._why(version)}"
            raise await self._undo(version, failure or late, cost, permanent=bool(failure))
        self._announce(version)
        return version

    async def unload(self, name: str) -> bool:
        """Returns whether the name was known."""
        if not self._knows(name):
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
            if version.copies.get(replica) is not copy:
                continue
            if version.name not in listed:
                self.lost(version, replica)
            elif (root := listed[version.name].get("root")) != copy.path and root != os.path.realpath(copy.path):
                warning = "serves another program's adapters under our names. Run only one proxy for each fleet"
                self._fleet._warn_once(warning, replica)
        self.catch_up(replica)
        if not self._installer(replica).turn.locked():
            for name in listed.keys() & self.retired.keys():
                self._fleet.spawn(self._unload_one(replica, name))

    async def check_receiver(self, replica: Replica) -> None:
        """Raises Misconfigured if deliveries cannot reach this replica."""
        await self._delivery.check(replica)

    async def sweep(self, replica: Replica) -> None:
        """Remove the delivered files that the replica is done with."""
        await self._delivery.sweep(replica, self.live.values())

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
        with self._fleet.surviving():
            await self._policy_check.check(version, replica, copy)
        if copy.state == CopyState.CHECKING:
            copy.become(CopyState.SERVING)
            self._fleet.event("serving", replica, name=name, gap=copy.probe and copy.probe.gap)

    async def _try_load(self, version: Version, replica: Replica, copy: Copy) -> None:
        installer = self._installer(replica)
        copy.tries += 1
        try:
            async with installer.turn, self._pause.if_required(replica):
                copy.path = await installer.load(version)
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
        if not is_eval(name):
            self._policy_check.warn_if_inert(self._trainers())

    async def _undo(self, version: Version, reason: str, cost: str = "", permanent: bool = True) -> LoadError:
        """Retire a version whose load has failed, and give the error that says so."""
        name = version.name
        message = f"Loading {name} failed: {reason}"
        if self.live.get(name) is version:
            await self._retire(name, Retired.UNDONE)
            message += cost
        self._fleet.event("failed", name=name, seconds=_since(version.started), warning=message)
        return LoadError(message, permanent)

    def _knows(self, name: str) -> bool:
        return name in self.live or any(name in replica.adapters for replica in self._fleet.replicas)

    def _drop(self, name: str) -> None:
        if version := self.live.pop(name, None):
            for copy in version.copies.values():
                copy.stop()
            version.copies.clear()
            self._delivery.release(version)
            self._fleet.changed()

    async def _retire(self, name: str, how: Retired) -> None:
        self._drop(name)
        self.retired[name] = how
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
