"""Adds to the sync's watcher what only the proxy can see: whether open rollouts make progress.

Stopping new traffic to a replica is cheap. Abandoning its open rollouts wastes their tokens and
favours short replies, so that takes evidence that they are dead, and somewhere else to send them.
"""

import asyncio
from dataclasses import dataclass

from ..sync import Broadcast, Fleet, Pause, Replica, Watcher
from ..sync.install import LOAD_TRY_TIMEOUT_S
from ..sync.replica import Standing, Trouble
from . import metrics
from .config import ProxyConfig
from .records import Records
from .router import Router
from .targets import Targets

UNSEEN_PATIENCE = 1.2  # times `stall_s`: a missing metrics page is weaker evidence than a still one
FAILURES_BEFORE_A_TEST = 3


@dataclass
class Progress:
    """One replica's signs of life, and how long there has been none. Only `RolloutWatcher` writes it."""

    tokens: float | None = None  # None until its metrics page has given a count
    visible: bool = True  # whether that page answered last time
    last_signs: tuple[float | None, int] | None = None
    quiet_s: float = 0.0
    loading_s: float = 0.0  # more quiet time, which a load explains
    unheard_s: float = 0.0  # quiet time since the last good health check, which nothing explains


class RolloutWatcher(Watcher):
    """Also sets aside a replica that is stuck or fails every rollout, and relieves a dead one."""

    def __init__(
        self, config: ProxyConfig, fleet: Fleet, broadcast: Broadcast, pause: Pause, router: Router, records: Records
    ) -> None:
        super().__init__(fleet, broadcast, pause, config.expected, config.poll_s, config.silent_s, config.check_policy)
        self._stall_s, self._router, self._records = config.stall_s, router, records
        self._targets = Targets(fleet, broadcast)
        self._progress: dict[Replica, Progress] = {}

    async def watch(self, replica: Replica) -> None:
        self._progress[replica] = Progress()
        await asyncio.gather(
            super().watch(replica),
            self._fleet.repeat(self._read_metrics, self._poll_s, replica),
            self._fleet.repeat(self._judge_progress, self._poll_s, replica),
        )

    async def _read_metrics(self, replica: Replica) -> None:
        progress = self._progress[replica]
        if not replica.up and not replica.rollouts:
            progress.tokens = None
            return
        try:
            figures = metrics.watched(await replica.ok("GET", "/metrics"))
        except Trouble:
            progress.visible = False
            return
        progress.visible = True
        if figures:
            row = {"replica": replica.index, "open": len(replica.rollouts), **figures}
            self._records.add("replicas", row)
        if "generation_tokens" in figures:
            tokens = figures["generation_tokens"] + figures.get("prompt_tokens", 0)
            if tokens < (progress.tokens or 0):
                replica.interrupt()  # it has restarted, so whatever is still open died with it
            progress.tokens = tokens
        else:
            self._fleet._warn_once("reports no token counts, so a stuck engine goes unseen", replica)

    async def _judge_progress(self, replica: Replica) -> None:
        """Time is counted in polls, so a proxy that stood still blames nobody."""
        progress, open_now = self._progress[replica], len(replica.rollouts)
        signs = (progress.tokens, replica.answered)
        cannot_tell = progress.tokens is None and replica.up
        if signs != progress.last_signs or not open_now or cannot_tell:
            progress.last_signs = signs
            progress.quiet_s = progress.loading_s = progress.unheard_s = 0.0
        elif replica.loading and self._is_well(replica) and progress.loading_s < LOAD_TRY_TIMEOUT_S:
            progress.loading_s += self._poll_s  # limited, for a stuck engine never ends a load
        elif not replica.paused:
            progress.quiet_s += self._poll_s
        if replica.standing is not Standing.UP:  # it fell silent, though a load or a pause hid that at first
            progress.quiet_s = max(progress.quiet_s, progress.unheard_s)
        progress.unheard_s += self._poll_s

        patience_s = self._stall_s if progress.visible else self._stall_s * UNSEEN_PATIENCE
        if progress.quiet_s >= patience_s:
            why = f"no token in {progress.quiet_s:.0f} s, with {open_now} rollouts open"
            self._set_aside(replica, why)
            self._relieve(replica)

    def _relieve(self, replica: Replica) -> None:
        """Abandon the open rollouts that a replica in better health can take."""
        for model in set(replica.rollouts.values()):
            if any(map(self._is_well, self._targets.find(model).replicas)):
                replica.interrupt(model)

    def _is_well(self, replica: Replica) -> bool:
        lively = self._progress[replica].quiet_s < self._stall_s / 2
        return lively and replica.standing is Standing.UP

    async def _check_health(self, replica: Replica) -> None:
        await super()._check_health(replica)
        if replica.standing is Standing.UP:
            self._progress[replica].unheard_s = 0.0
        if replica.failures < FAILURES_BEFORE_A_TEST or replica.paused or replica.loading:
            return
        try:  # a request of our own tells a broken replica from a request that breaks any
            await replica.make_a_token()
        except Trouble as trouble:
            if not isinstance(trouble.__cause__, TimeoutError):  # it may only have a long queue
                self._set_aside(replica, f"its rollouts fail, and so does a test: {trouble}")

    def _let_in(self, replica: Replica) -> None:
        sizes = [info.get("cache_config", "block_size") or 16 for info in self._fleet.info.values()]
        self._router.block_size = min(sizes)
        self._router.forget(replica.index)  # its cache may be gone
        super()._let_in(replica)


Pool = RolloutWatcher  # its earlier name
