"""Lets each replica in, sets it aside when it stops answering, and lets it back in."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import aiohttp

from .broadcast import Broadcast
from .checks import Expected, Misconfigured, check, read_info
from .fleet import Fleet
from .pause import Pause
from .replica import Replica, Standing, Trouble

REFUSAL_PATIENCE_S = 20.0  # if the token has worked this lately, a refusal may be the gateway's hiccup


class Watcher:
    """The one writer of each replica's `standing`. Run `watch` once for each replica."""

    def __init__(
        self,
        fleet: Fleet,
        broadcast: Broadcast,
        pause: Pause,
        expected: Expected,
        poll_s: float = 1.0,
        silent_s: float = 6.0,
        check_policy: bool = True,
    ) -> None:
        self._fleet, self._broadcast, self._pause = fleet, broadcast, pause
        self._expected, self._check_policy = expected, check_policy
        self._poll_s, self._silent_s = poll_s, silent_s
        self._last_healthy: dict[Replica, float] = {}
        self.unseen = set(fleet.replicas)  # not yet tried once
        self.startup_errors: dict[Replica, str] = {}

    async def watch(self, replica: Replica) -> None:
        await asyncio.gather(
            self._fleet.repeat(self._look, self._poll_s, replica),
            self._fleet.repeat(self._mend, self._poll_s, self._broadcast.sweep, replica),
        )

    async def first_look(self) -> None:
        """Wait until each replica has been tried once. Raises Misconfigured if one is wrong."""
        await self._fleet.until(lambda: not self.unseen, None)
        if self.startup_errors:
            raise Misconfigured("; ".join(self.startup_errors.values()))

    async def _look(self, replica: Replica) -> None:
        if replica.up:
            work = [self._check_health(replica), self._mend(self._broadcast.reconcile, replica)]
            if self._pause.passed_on:
                work.append(self._mend(self._pause.release, replica))
            await asyncio.gather(*work)
            return
        try:
            await self._start_up_checks(replica)
        except (Trouble, Misconfigured) as error:
            self._keep_out(replica, error)
        else:
            self._let_in(replica)
        finally:
            self.unseen.discard(replica)
            self._fleet.changed()

    async def _start_up_checks(self, replica: Replica) -> None:
        """They are repeated when a replica comes back, since its flags may have changed."""
        fleet = self._fleet
        await replica.ok("GET", "/health")
        info = await read_info(replica)
        others = {other: theirs for other, theirs in fleet.info.items() if other is not replica}
        warnings = check(info, self._expected, others)
        await self._broadcast.check_receiver(replica)
        if fleet.info.get(replica) != info:
            fleet.info[replica] = info
            for warning in warnings:
                fleet.event("warning", replica, warning=warning)
        await self._pause.release(replica)
        await replica.make_a_token()  # /health stays 200 while an engine is stuck
        if self._check_policy:
            await self._broadcast._policy_check.prepare(replica)
        await self._broadcast.reconcile(replica)  # drops what it has lost, before any rollout

    def _let_in(self, replica: Replica) -> None:
        replica.standing = Standing.UP
        self._last_healthy[replica] = time.monotonic()
        self.startup_errors.pop(replica, None)
        self._fleet.event("up", replica)
        self._broadcast.catch_up(replica)

    def _keep_out(self, replica: Replica, error: Trouble | Misconfigured) -> None:
        misconfigured = isinstance(error, Misconfigured)
        denied = isinstance(error, Trouble) and error.status in (401, 403)
        why = f"{error} (is the token right?)" if denied else str(error)
        repeated = why == replica.why_down
        worked_lately = time.monotonic() - self._last_healthy.get(replica, float("-inf")) < REFUSAL_PATIENCE_S
        hopeless = misconfigured or (denied and repeated and not worked_lately)
        replica.standing = Standing.UNUSABLE if hopeless else Standing.DOWN
        replica.why_down = why
        if not repeated:
            self._fleet.event("waiting", replica, warning=f"is not in use: {why}")
        if misconfigured and not self._broadcast.live:
            self.startup_errors[replica] = f"{replica} {error}"

    async def _check_health(self, replica: Replica) -> None:
        try:
            await replica.ok("GET", "/health")
        except Trouble as trouble:
            unreachable = isinstance(trouble.__cause__, aiohttp.ClientConnectorError)
            silent = time.monotonic() - self._last_healthy[replica] >= self._silent_s
            # One failure proves little: it may be a DNS lookup, or this process stood still.
            if replica.standing is Standing.UP:
                replica.standing = Standing.SUSPECT
            elif unreachable or silent:
                self._set_aside(replica, str(trouble))
        else:
            self._last_healthy[replica] = time.monotonic()
            if replica.standing is Standing.SUSPECT:
                replica.standing = Standing.UP

    async def _mend(self, step: Callable[[Replica], Awaitable[None]], replica: Replica) -> None:
        """Make up for a load, an unload, a resume or a removal that the replica missed."""
        if replica.up:
            with self._fleet.surviving(), contextlib.suppress(Trouble):
                await step(replica)

    def _set_aside(self, replica: Replica, why: str) -> None:
        """It gets no new work. Its open rollouts run on."""
        if replica.up:
            replica.standing, replica.why_down = Standing.DOWN, why
            self._pause._let_go(replica)
            self._broadcast.suspend(replica)
            self._fleet.event("down", replica, warning=f"is set aside: {why}")
