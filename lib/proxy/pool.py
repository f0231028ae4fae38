"""Adds to the sync's watcher what only the proxy can see: whether open rollouts make progress."""

import asyncio
import time
from dataclasses import dataclass, field

from ..sync import Broadcast, Replica
from ..sync.fleet import Fleet
from ..sync.pause import Pause
from ..sync.replica import Trouble
from ..sync.watch import Watcher
from . import metrics
from .config import ProxyConfig
from .records import Records
from .router import Router


@dataclass
class Progress:
    """The signs of life of one replica's engine, and how long there has been none."""

    tokens: float | None = None
    last_signs: tuple[float | None, int] | None = None
    quiet_s: float = 0.0
    looked: float = field(default_factory=time.monotonic)


class Pool(Watcher):
    """Also sets aside a replica that is stuck, and sends its open rollouts elsewhere."""

    def __init__(
        self,
        config: ProxyConfig,
        fleet: Fleet,
        broadcast: Broadcast,
        pause: Pause,
        router: Router,
        records: Records,
    ) -> None:
        super().__init__(
            fleet,
            broadcast,
            pause,
            config.expected,
            config.poll_s,
            config.silent_s,
            config.check_policy,
        )
        self._stall_s, self._router, self._records = config.stall_s, router, records
        self._progress: dict[Replica, Progress] = {}

    async def _check_health(self, replica: Replica) -> None:
        progress = self._progress[replica]
        was_busy = bool(replica.rollouts) and not replica.paused
        await asyncio.gather(super()._check_health(replica), self._read_metrics(replica, progress))
        signs, now = (progress.tokens, replica.answered), time.monotonic()
        if progress.tokens is None or signs != progress.last_signs or not replica.rollouts:
            progress.quiet_s = 0.0
        elif was_busy and not replica.paused:
            progress.quiet_s += now - progress.looked
        progress.last_signs, progress.looked = signs, now
        if replica.up and progress.quiet_s >= self._stall_s:
            open_now = len(replica.rollouts)
            self._set_aside(replica, f"no token in {progress.quiet_s:.0f} s, with {open_now} rollouts open")

    async def _read_metrics(self, replica: Replica, progress: Progress) -> None:
        try:
            figures = metrics.watched(await replica.ok("GET", "/metrics"))
        except Trouble:  # a stuck engine can take its metrics page with it
            return
        if figures:
            row = {"replica": replica.index, "open": len(replica.rollouts), **figures}
            self._records.add("replicas", row)
        if "generation_tokens" in figures:
            progress.tokens = figures["generation_tokens"] + figures.get("prompt_tokens", 0)
        elif progress.last_signs is None:
            warning = "reports no token counts, so a stuck engine goes unseen"
            self._fleet.event("warning", replica, warning=warning)

    def _let_in(self, replica: Replica) -> None:
        infos = self._fleet.info.values()
        self._router.block_size = min(info.get("cache_config", "block_size") or 16 for info in infos)
        self._progress[replica] = Progress()
        super()._let_in(replica)

    def _set_aside(self, replica: Replica, why: str) -> None:
        super()._set_aside(replica, why)
        self._router.forget(replica.index)
        replica.interrupt()
