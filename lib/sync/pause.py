"""TRL's pause: dropped in `overlap`, and passed on in `pause`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from .fleet import Fleet
from .replica import Replica, Trouble, object_with
from .settings import Settings


class Pause:
    """A pause that is passed on is a lease, so it ends even if the trainer dies.

    It is `active` from `pause` until `resume`, a failed load, or `lease_s` of silence.
    """

    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._fleet, self._lease_s = fleet, settings.pause_lease_s
        self._overlap = settings.sync == "overlap"
        self.active = False
        self._lease: asyncio.TimerHandle | None = None

    @property
    def passed_on(self) -> bool:
        all_can_overlap = all(info.can_overlap for info in self._fleet.info.values())
        return not (self._overlap and all_can_overlap)

    async def pause(self, query: str) -> None:
        """`query` is forwarded as it came: without `mode=keep`, vLLM aborts every rollout."""
        self._fleet.event("pause", passed_on=self.passed_on)
        if self.passed_on:
            self.active = True
            self._renew()
            await asyncio.gather(*(self._pause_one(replica, query) for replica in self._fleet.up))

    async def resume(self) -> None:
        was_active, self.active = self.active, False
        self._stop_lease()
        for replica in self._fleet.replicas:
            replica.paused = False
        if was_active:
            # A failure here is mended at that replica's next health check.
            ready = [replica for replica in self._fleet.up if not self._needed_for_a_load(replica)]
            resumes = [replica.ask("POST", "/resume") for replica in ready]
            await asyncio.gather(*resumes, return_exceptions=True)
        self._fleet.event("resume")

    async def release(self, replica: Replica) -> None:
        """Resume a replica that missed a resume, or that an earlier proxy left paused."""
        state = await replica.ask("GET", "/is_paused", object_with("is_paused", bool))
        should_be_paused = replica.paused or (self.active and replica.up)
        if state.is_paused and not should_be_paused and not self._needed_for_a_load(replica):
            await replica.ask("POST", "/resume")

    def let_go(self, replica: Replica) -> None:
        """One that is set aside leaves the pause, so `release` resumes it when it returns."""
        replica.paused = False

    @contextlib.contextmanager
    def during_load(self) -> Iterator[None]:
        """The lease stands still during a load. After a failed one, nobody else would resume."""
        self._stop_lease()
        try:
            yield
        except BaseException:
            self._abandon("the load failed or the trainer went away")
            raise
        self._renew()

    @contextlib.asynccontextmanager
    async def if_required(self, replica: Replica) -> AsyncIterator[None]:
        """An old vLLM must be paused for every load, also for one after the trainer's resume."""
        if replica.paused or self._fleet.info[replica].can_overlap:
            yield
            return
        replica.paused = True
        try:
            await replica.ask("POST", "/pause?mode=keep&clear_cache=false")
            yield
        finally:
            if not self.active:
                replica.paused = False
                with contextlib.suppress(Trouble):
                    await replica.ask("POST", "/resume")

    def _needed_for_a_load(self, replica: Replica) -> bool:
        return replica.loading and not self._fleet.info[replica].can_overlap

    async def _pause_one(self, replica: Replica, query: str) -> None:
        try:
            await replica.ask("POST", f"/pause?{query}" if query else "/pause")
            replica.paused = self.active and replica.up  # it may have been set aside meanwhile
        except Trouble as trouble:  # versioned names keep a load correct without the pause
            self._fleet.event("warning", replica, warning=f"was not paused: {trouble}")

    def _renew(self) -> None:
        self._stop_lease()
        reason = f"the trainer has been silent for {self._lease_s:g} s"
        self._lease = asyncio.get_running_loop().call_later(self._lease_s, self._abandon, reason)

    def _stop_lease(self) -> None:
        if self._lease:
            self._lease.cancel()

    def _abandon(self, reason: str) -> None:
        if self.active:
            self._fleet.event("warning", warning=f"resuming the replicas: {reason}")
            self._fleet.spawn(self.resume())
