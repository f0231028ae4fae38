"""Watches what only the proxy can see: whether open rollouts make progress.

Stopping new traffic to a replica is cheap. Abandoning its open rollouts wastes their tokens and
favours short replies, so that takes evidence that they are dead, and somewhere else to send them.
"""

from dataclasses import dataclass

from ..sync import Sync
from ..sync.install import LOAD_TRY_TIMEOUT_S
from ..sync.replica import Replica, Standing, Trouble
from . import metrics, targets
from .config import ProxyConfig
from .records import Records

UNSEEN_PATIENCE = 1.2  # times `stall_s`: a missing metrics page is weaker evidence than a still one
FAILURES_BEFORE_A_TEST = 3


@dataclass
class Progress:
    """A replica's signs of life, and how long it has shown none. `RolloutWatcher` writes it."""

    tokens: float | None = None  # None until its metrics page has given a count
    visible: bool = True  # whether that page answered last time
    last_signs: tuple[float | None, float] | None = None
    quiet_s: float = 0.0
    loading_s: float = 0.0  # more quiet time, which a load explains
    last_healthy: float = 0.0
    unheard_s: float = 0.0  # quiet time since the last good health check, which nothing explains


class RolloutWatcher:
    """Sets aside a replica that is stuck or fails every rollout, and relieves a dead one."""

    def __init__(self, sync: Sync, config: ProxyConfig, records: Records) -> None:
        self._sync, self._fleet = sync, sync.fleet
        self._poll_s, self._stall_s, self._records = config.poll_s, config.stall_s, records
        self._progress: dict[Replica, Progress] = {}

    def watch(self, replica: Replica) -> None:
        if replica not in self._progress:
            self._progress[replica] = Progress()
            for step in (self._read_metrics, self._judge_progress, self._test_if_failing):
                self._fleet.repeat(step, self._poll_s, replica)

    async def _read_metrics(self, replica: Replica) -> None:
        progress = self._progress[replica]
        if not replica.up and not replica.rollouts:
            progress.tokens = None
            return
        try:
            figures = metrics.watched(await replica.ask("GET", "/metrics"))
        except Trouble as trouble:
            progress.visible = False
            if trouble.ours:
                progress.tokens = None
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
            self._fleet.warn_once("reports no token counts, so a stuck engine goes unseen", replica)

    async def _judge_progress(self, replica: Replica) -> None:
        """Time is counted in polls, so a proxy that stood still blames nobody."""
        progress, open_now = self._progress[replica], len(replica.rollouts)
        signs = (progress.tokens, replica.answered_at)
        cannot_tell = progress.tokens is None and replica.up
        if signs != progress.last_signs or not open_now or cannot_tell:
            progress.last_signs = signs
            progress.quiet_s = progress.loading_s = progress.unheard_s = 0.0
        elif replica.loading and self._is_well(replica) and progress.loading_s < LOAD_TRY_TIMEOUT_S:
            progress.loading_s += self._poll_s  # limited, for a stuck engine never ends a load
        elif not replica.paused:
            progress.quiet_s += self._poll_s
        if progress.last_healthy != replica.healthy_at:
            progress.last_healthy, progress.unheard_s = replica.healthy_at, 0.0
        if replica.standing is not Standing.UP:  # a load or a pause may have hidden its silence
            progress.quiet_s = max(progress.quiet_s, progress.unheard_s)
        progress.unheard_s += self._poll_s

        patience_s = self._stall_s if progress.visible else self._stall_s * UNSEEN_PATIENCE
        if progress.quiet_s >= patience_s:
            why = f"no token in {progress.quiet_s:.0f} s, with {open_now} rollouts open"
            self._sync.watcher.set_aside(replica, why)
            self._relieve(replica)

    def _relieve(self, replica: Replica) -> None:
        """Abandon the open rollouts that a replica in better health can take."""
        for model in set(replica.rollouts.values()):
            if any(map(self._is_well, targets.find(self._sync, model).replicas)):
                replica.interrupt(model)

    def _is_well(self, replica: Replica) -> bool:
        lively = self._progress[replica].quiet_s < self._stall_s / 2
        return lively and replica.standing is Standing.UP

    async def _test_if_failing(self, replica: Replica) -> None:
        failing = replica.up and replica.failures >= FAILURES_BEFORE_A_TEST
        if not failing or replica.paused or replica.loading:
            return
        try:  # a request of our own tells a broken replica from a request that breaks any
            await replica.make_a_token()
        except Trouble as trouble:
            may_be_queued = isinstance(trouble.__cause__, TimeoutError)
            if not (may_be_queued or trouble.ours):
                self._sync.watcher.set_aside(replica, f"its rollouts fail, and so does a test: {trouble}")
