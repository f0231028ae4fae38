"""Which versions are live, and the work of getting each onto every replica."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Iterable

from .delivery import Delivery
from .fleet import Fleet
from .install import Installer, LoadError, PlainInstaller
from .pause import Pause
from .policy_check import Inspector
from .replica import Replica, Trouble
from .settings import Settings
from .strength import strength
from .versions import Copy, CopyState, Latest, Version, is_eval

UNLOAD_WAIT_S = 2.0


class Broadcast:
    """Makes a version live with `load`, and retires it with `unload`.

    Each copy has one task, which retries until it succeeds or the version goes. A broadcast, a slow
    mount's catching up and a restarted replica's refill are all that task, and differ only in who
    waits for it. Only this class writes `live` and `unloaded`, or adds and removes copies.
    """

    def __init__(self, fleet: Fleet, pause: Pause, delivery: Delivery, settings: Settings) -> None:
        self._fleet, self._pause, self._settings = fleet, pause, settings
        self.delivery = delivery
        self.inspector = Inspector(fleet, pause, settings.retry_s) if settings.check_policy else None
        self._installer = functools.cache(self._new_installer)
        self.live: dict[str, Version] = {}  # oldest first
        self.unloaded: dict[str, None] = Latest()  # by the client, and not loaded since

    async def load(self, name: str, path: str) -> Version:
        """Returns once every replica that is up serves it, or some do and the grace is over.

        A load that fails or is cancelled is undone.
        """
        version = Version(name, path, private=self._settings.private_names)
        try:
            version.strength = await asyncio.to_thread(strength, path)
            await self.delivery.pack(version)
        except OSError as error:
            raise await self._undo(version, str(error)) from None
        if name in self.live:
            version.replaced = True
            self._drop(name)
        self.unloaded.pop(name, None)
        behind = self._behind()
        self.live[name] = version
        for replica in self._fleet.replicas:
            replica.interrupt(name)  # these run on the name's old weights
            self.catch_up(replica)

        until, timeout_s = self._fleet.until, self._settings.load_timeout_s
        deadline = time.monotonic() + timeout_s
        try:
            while await until(lambda: version.holders() or self._failure(version), deadline - time.monotonic()):
                await until(lambda: self._settled(version, behind), self._settings.grace_s)
                if version.holders() or self._failure(version):  # or its only holder has gone meanwhile
                    break
        except asyncio.CancelledError:
            await self._undo(version, "it was cancelled")
            raise
        if failure := self._failure(version):
            raise await self._undo(version, failure)
        if not version.holders():
            late = f"no replica loaded it in {timeout_s:g} s: {self.why_lacking(version)}"
            raise await self._undo(version, late, permanent=False)
        lacking = [replica.index for replica in self._fleet.replicas if replica not in version.holders()]
        warning = f"{name} is live without {self.why_lacking(version)}" if lacking else ""
        self._fleet.event("published", name=name, seconds=_since(version.started), lacking=lacking, warning=warning)
        return version

    async def confirm(self) -> None:
        """A paused replica cannot be checked, so a load's LoadError may come only after the resume."""
        if trainers := self._trainers():
            newest = trainers[-1]
            await self._fleet.until(lambda: not newest.replicas_in(CopyState.CHECKING), self._settings.grace_s)
            if newest.barred_everywhere:
                raise await self._undo(newest, self.why_lacking(newest))

    async def unload(self, name: str) -> bool:
        """Returns whether the name was live."""
        if name not in self.live:
            return False
        self.unloaded[name] = None
        await self.retire(name)
        self._fleet.event("unloaded", name=name)
        return True

    async def retire(self, *names: str) -> None:
        for name in names:
            self._drop(name)
        await self._tidy(self._fleet.up)

    async def close(self) -> None:
        """Stop all work, so that no load comes later, and unload whatever nobody can ask for."""
        await self._fleet.close()
        if self._settings.private_names:
            for name in list(self.live):
                self._drop(name)
        await self._tidy(self._fleet.info)  # one that is set aside may still answer
        await self._fleet.close()

    async def reconcile(self, replica: Replica) -> None:
        """Compare what a replica lists with what it should hold, and mend the difference."""
        installer = self._installer(replica)
        # Taken first, because a list says nothing of a load that ended after it was asked for.
        believed = {v: v.copies[replica] for v in self.live.values() if replica in v.holders()}
        await replica.list_models()
        for version, copy in believed.items():
            if version.copies.get(replica) is copy and not installer.owns(version.model):
                self.lost(version, replica)
        self.catch_up(replica)
        if self._leftovers(replica) and not installer.turn.locked():
            self._fleet.spawn(self._unload_leftovers(replica))
        await installer.guard()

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

    def why_lacking(self, version: Version | None) -> str:
        """The reason of each replica that does not serve this version."""
        reasons = []
        for replica in self._fleet.replicas:
            copy = version.copies.get(replica) if version else None
            if not replica.up:
                reasons.append(f"{replica}: {replica.why_down}")
            elif not copy:
                reasons.append(f"{replica}: it does not hold it yet")
            elif copy.state not in (CopyState.SERVING, CopyState.CHECKING):
                reasons.append(f"{replica}: {copy.error}")
        return "; ".join(reasons)

    async def _install(self, version: Version, replica: Replica, copy: Copy) -> None:
        """A copy's task."""
        name, started = version.name, time.monotonic()
        while True:
            with self._fleet.surviving():
                await self._try_load(version, replica, copy)
            if copy.state != CopyState.LOADING:
                break
            await asyncio.sleep(self._settings.retry_s)
        if copy.state == CopyState.REFUSED:
            self._fleet.event("refused", name=name, warning=f"{name}: {copy.error}")
            return
        details = {"retried_for": copy.error} if copy.tries > 1 else {}
        self._fleet.event("loaded", replica, name=name, tries=copy.tries, seconds=_since(started), **details)
        if self.inspector:
            with self._fleet.surviving():
                await self.inspector.check(version, replica, copy)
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
            copy.become(CopyState.REFUSED, str(error))
        else:
            copy.become(CopyState.CHECKING)

    def _new_installer(self, replica: Replica) -> Installer:
        if self._settings.private_names:
            return Installer(replica, self.delivery)
        return PlainInstaller(replica, self.delivery, self._settings.poll_s)

    def _trainers(self) -> list[Version]:
        return [version for name, version in self.live.items() if not is_eval(name)]

    def _behind(self) -> set[Replica]:
        """Those still short of an earlier version. Waiting for them would slow every sync."""
        copies = [pair for version in self._trainers() for pair in version.copies.items()]
        return {replica for replica, copy in copies if not copy.loaded and copy.tries > 1}

    def _settled(self, version: Version, behind: set[Replica]) -> bool:
        """Whether the load has failed, or no copy is left that is worth waiting for."""
        if self._failure(version):
            return True
        loading = version.replicas_in(CopyState.LOADING)
        checking = version.replicas_in(CopyState.CHECKING)
        # A paused replica cannot answer the policy check, so that is left until the resume.
        return behind.issuperset(loading) and (self._pause.active or not checking)

    def _failure(self, version: Version) -> str | None:
        """Why the load can never succeed, if that is known."""
        replicas = self._fleet.replicas
        if self.live.get(version.name) is not version:
            return "it was unloaded or loaded again meanwhile"
        if version.barred_everywhere or (replicas and all(replica.unusable for replica in replicas)):
            return self.why_lacking(version)
        if refusers := version.replicas_in(CopyState.REFUSED):
            return version.copies[refusers[0]].error
        return None

    async def _undo(self, version: Version, reason: str, permanent: bool = True) -> LoadError:
        """Retire a version whose load has failed, and give the error that says so."""
        name = version.name
        message = f"Loading {name} failed: {reason}"
        if self.live.get(name) is version:
            await self.retire(name)
            if version.replaced:
                message += f". What {name} held before was unloaded for this, and must be loaded again"
        self._fleet.event("failed", name=name, seconds=_since(version.started), warning=message)
        return LoadError(message, permanent)

    def _drop(self, name: str) -> Version:
        version = self.live.pop(name)
        for copy in version.copies.values():
            copy.stop()
        version.copies.clear()
        self.delivery.release(version)
        self._fleet.changed()
        return version

    async def _tidy(self, replicas: Iterable[Replica]) -> None:
        unloads = [self._fleet.spawn(self._unload_leftovers(replica)) for replica in replicas]
        if unloads:
            await asyncio.wait(unloads, timeout=UNLOAD_WAIT_S)

    def _leftovers(self, replica: Replica) -> set[str]:
        """What we loaded there and is no longer live, however it came to go."""
        return self._installer(replica).ours() - {version.model for version in self.live.values()}

    async def _unload_leftovers(self, replica: Replica) -> None:
        installer = self._installer(replica)
        # After any failure, `reconcile` tries again.
        with self._fleet.surviving(), contextlib.suppress(Trouble):
            async with installer.turn:
                await replica.list_models()
                for model in self._leftovers(replica):
                    await installer.unload(model)


def _since(started: float) -> float:
    return round(time.monotonic() - started, 4)
