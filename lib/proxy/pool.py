"""Watches each replica, sets it aside when it is dead or stuck, and lets it back in."""

import asyncio
import time

import aiohttp

from ..sync import Broadcast, Replica, policy
from ..sync.checks import Misconfigured, check, read_info
from ..sync.fleet import Fleet
from ..sync.pause import Pause
from ..sync.replica import Trouble
from . import metrics
from .config import ProxyConfig
from .records import Records
from .router import Router


class Pool:
    def __init__(
        self, config: ProxyConfig, fleet: Fleet, broadcast: Broadcast, pause: Pause, router: Router, records: Records
    ) -> None:
        self._config, self._fleet, self._broadcast = config, fleet, broadcast
        self._pause, self._router, self._records = pause, router, records
        self.unseen = set(fleet.replicas)  # not yet tried once
        self.startup_errors: dict[Replica, str] = {}

    async def watch(self, replica: Replica) -> None:
        while True:
            if await self._admit(replica):
                self._set_aside(replica, await self._until_fault(replica))
            await asyncio.sleep(self._config.poll_s)

    async def _admit(self, replica: Replica) -> bool:
        """The start-up checks. They are repeated when a replica comes back, since its flags may have changed."""
        fleet = self._fleet
        try:
            await replica.ok("GET", "/health")
            info = await read_info(replica)
            warnings = check(info, self._config.expected, {r: i for r, i in fleet.info.items() if r is not replica})
            if fleet.info.get(replica) != info:
                fleet.info[replica] = info
                for warning in warnings:
                    fleet.event("warning", replica, warning=warning)
            await self._pause.release(replica)
            # /health stays 200 while an engine is stuck. A token is proof.
            await replica.ok("POST", "/v1/completions", {"model": info.model, "prompt": "Hi", "max_tokens": 1})
            if self._config.check_policy:
                await policy.take_baseline(replica)
            await self._broadcast.reconcile(replica)  # drops what it has lost, before it gets any rollout
        except (Trouble, Misconfigured) as error:
            denied = isinstance(error, Trouble) and error.status in (401, 403)
            why = f"{error} (is the token right?)" if denied else str(error)
            if why != replica.why_down:
                fleet.event("waiting", replica, warning=f"is not in use: {why}")
            # One refusal of the token may be the gateway's hiccup.
            replica.unusable = isinstance(error, Misconfigured) or (denied and why == replica.why_down)
            replica.why_down = why
            if isinstance(error, Misconfigured) and not self._broadcast.live:
                self.startup_errors[replica] = f"{replica} {error}"
        else:
            replica.up, replica.unusable = True, False
            self.startup_errors.pop(replica, None)
            self._router.block_size = min(i.get("cache_config", "block_size") or 16 for i in fleet.info.values())
            fleet.event("up", replica)
            self._broadcast.catch_up(replica)
        self.unseen.discard(replica)
        fleet.changed()
        return replica.up

    async def _until_fault(self, replica: Replica) -> str:
        config = self._config
        answered = looked = time.monotonic()
        progress: tuple[float | None, int] | None = None
        tokens, stalled_s = None, 0.0
        while True:
            await asyncio.sleep(config.poll_s)
            busy = bool(replica.rollouts) and not replica.paused
            health, page, *_ = await asyncio.gather(
                replica.ok("GET", "/health"),
                replica.ok("GET", "/metrics"),
                self._broadcast.reconcile(replica),
                *([self._pause.release(replica)] if self._pause.passed_on else []),
                return_exceptions=True,
            )
            now = time.monotonic()
            if not isinstance(health, BaseException):
                answered = now
            elif isinstance(health.__cause__, aiohttp.ClientConnectorError) or now - answered >= config.silent_s:
                return str(health)

            figures = metrics.watched(page) if isinstance(page, str) else {}
            if figures:
                self._records.add("replicas", {"replica": replica.index, "open": len(replica.rollouts), **figures})
            # A stuck engine can take its metrics page with it, so a missing page is no progress, and an answer is.
            previous = progress
            if "generation_tokens" in figures:
                tokens = figures["generation_tokens"] + figures.get("prompt_tokens", 0)
            elif isinstance(page, str) and progress is None:
                self._fleet.event("warning", replica, warning="reports no token counts, so a stuck engine goes unseen")
            progress = (tokens, replica.answered)
            if tokens is None or progress != previous or not replica.rollouts:
                stalled_s = 0.0
            elif busy and not replica.paused:
                stalled_s += now - looked
            looked = now
            if stalled_s >= config.stall_s:
                return f"no token in {stalled_s:.0f} s, with {len(replica.rollouts)} rollouts open"

    def _set_aside(self, replica: Replica, why: str) -> None:
        replica.up, replica.paused, replica.why_down = False, False, why
        self._broadcast.suspend(replica)
        self._router.forget(replica.index)
        self._fleet.event("down", replica, warning=f"is set aside: {why}")
        replica.interrupt()
