"""Which versions are live, and the work of getting each onto every replica."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Iterable

from .delivery import Delivery
from .fleet import Event, Fleet, since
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
        self.inspector = Inspector(fleet, pause, settings) if settings.check_policy else None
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
        self.live[name] = version
        for replica in self._fleet.replicas:
            replica.interrupt(name)  # these run on the name's old weights
            self.catch_up(replica)
        try:
            await self._see_through(version, self._behind(version))
        except asyncio.CancelledError:
            await self._undo(version, "it was cancelled")
            raise
        done = self._ready(version) + version.replicas_in(CopyState.BARRED)
        lacking = [replica.index for replica in self._fleet.replicas if replica not in done]
        warning = f"{name} is live without {self.why_lacking(version)}" if lacking else ""
        seconds = since(version.started)
        self._fleet.event("published", name=name, seconds=seconds, lacking=lacking, warning=warning)
        return version

    async def confirm(self) -> None:
        """After a pause, wait for the checks that it held up. Raises LoadError as `load` does."""
        if trainers := self._trainers():
            newest = trainers[-1]
            if newest.replicas_in(CopyState.CHECKING) or newest.barred_everywhere:
                had_their_grace = set(newest.replicas_in(CopyState.LOADING))
                await self._see_through(newest, self._behind(newest) | had_their_grace)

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
            version.copies.pop(replica).task.cancel()
            self._fleet.event("lost", replica, name=version.name)

    def suspend(self, replica: Replica) -> None:
        """Stop working on a replica that has been set aside. `catch_up` takes it up again."""
        for version in self.live.values():
            copy = version.copies.get(replica)
            if copy and copy.state not in (CopyState.SERVING, CopyState.BARRED):
                version.copies.pop(replica).task.cancel()

    def why_lacking(self, version: Version | None) -> str:
        """The reason of each replica that does not serve this version."""
        reasons = []
        for replica in self._fleet.replicas:
            copy = version.copies.get(replica) if version else None
            is_barred = copy and copy.state == CopyState.BARRED  # which outlasts an outage
            if not replica.up and not is_barred:
                reasons.append(f"{replica}: {replica.why_down}")
            elif not version or not copy:
                reasons.append(f"{replica}: it does not hold it yet")
            elif replica not in self._ready(version):
                reasons.append(f"{replica}: {copy.error}")
        return "; ".join(reasons)

    async def _install(self, version: Version, replica: Replica, copy: Copy) -> None:
        """A copy's task. It repeats each step until that moves the copy to another state."""
        steps = {CopyState.LOADING: self._try_load, CopyState.CHECKING: self._try_check}
        while (state := copy.state) in steps:
            with self._fleet.surviving():
                try:
                    await steps[state](version, replica, copy)
                except Trouble as trouble:
                    copy.error = str(trouble)
            if copy.state == state:
                await asyncio.sleep(self._settings.retry_s)

    async def _try_load(self, version: Version, replica: Replica, copy: Copy) -> None:
        name, installer = version.name, self._installer(replica)
        copy.tries += 1
        try:
            async with installer.turn, self._pause.if_required(replica):
                await installer.load(version)
        except LoadError as error:
            copy.become(CopyState.REFUSED, str(error))
            self._fleet.event("refused", name=name, warning=f"{name}: {error}")
            return
        details: Event = {"tries": copy.tries, "seconds": since(copy.started)}
        if copy.tries > 1:
            details["retried_for"] = copy.error
        copy.become(CopyState.CHECKING, "it has not answered the policy check yet")
        self._fleet.event("loaded", replica, name=name, **details)

    async def _try_check(self, version: Version, replica: Replica, copy: Copy) -> None:
        if self.inspector:
            await self.inspector.check(version, replica, copy)
        if copy.state != CopyState.BARRED:
            copy.become(CopyState.SERVING)
            gap = copy.probe.gap if copy.probe else None
            self._fleet.event("serving", replica, name=version.name, gap=gap)

    def _new_installer(self, replica: Replica) -> Installer:
        if self._settings.private_names:
            return Installer(replica, self.delivery)
        return PlainInstaller(replica, self.delivery, self._settings.poll_s)

    def _trainers(self) -> list[Version]:
        return [version for name, version in self.live.items() if not is_eval(name)]

    def _behind(self, version: Version) -> set[Replica]:
        """Those still short of an earlier version. Waiting for them would slow every sync."""
        behind = set()
        for earlier in set(self._trainers()) - {version}:
            behind.update(earlier.replicas_in(CopyState.CHECKING))
            loading = earlier.replicas_in(CopyState.LOADING)
            behind.update(replica for replica in loading if earlier.copies[replica].tries > 1)
        return behind

    def _ready(self, version: Version) -> list[Replica]:
        """A paused replica cannot answer the policy check, so that is left to `confirm`."""
        held_up = version.replicas_in(CopyState.CHECKING) if self._pause.active else []
        return version.servers() + held_up

    async def _see_through(self, version: Version, behind: set[Replica]) -> None:
        """Wait for a first replica, and then for all that are not `behind`. Undoes a failure."""

        def is_decided() -> bool:
            return bool(self._ready(version) or self._failure(version))

        def is_settled() -> bool:
            pending = set(version.replicas_in(CopyState.LOADING, CopyState.CHECKING))
            return bool(self._failure(version)) or pending <= behind.union(self._ready(version))

        timeout_s = self._settings.load_timeout_s
        deadline = time.monotonic() + timeout_s
        while await self._fleet.until(is_decided, deadline - time.monotonic()):
            await self._fleet.until(is_settled, self._settings.grace_s)
            if is_decided():  # or its only replica has gone meanwhile
                break
        if failure := self._failure(version):
            raise await self._undo(version, failure)
        if not self._ready(version):
            late = f"no replica came to serve it in {timeout_s:g} s: {self.why_lacking(version)}"
            raise await self._undo(version, late, permanent=False)

    def _failure(self, version: Version) -> str | None:
        """Why the load can never succeed, if that is known."""
        replicas = self._fleet.replicas
        if self.live.get(version.name) is not version:
            return "it was unloaded or loaded again meanwhile"
        all_unusable = replicas and all(replica.unusable for replica in replicas)
        if version.barred_everywhere or all_unusable:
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
        self._fleet.event("failed", name=name, seconds=since(version.started), warning=message)
        return LoadError(message, permanent)

    def _drop(self, name: str) -> Version:
        version = self.live.pop(name)
        for copy in version.copies.values():
            copy.task.cancel()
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
