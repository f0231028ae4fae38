"""Lets each replica in, sets it aside when it stops answering, and lets it back in."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

import aiohttp

from .broadcast import Broadcast
from .checks import Misconfigured, errors, read_info, warnings
from .fleet import Fleet
from .pause import Pause
from .replica import NOT_REACHED, Replica, Standing, Trouble
from .settings import Settings

log = logging.getLogger(__name__)
REFUSAL_PATIENCE_S = 20.0  # if the token worked this lately, a refusal may be a gateway's hiccup


class Watcher:
    """The one writer of each replica's `standing`. Run `watch` once for each replica."""

    def __init__(self, fleet: Fleet, broadcast: Broadcast, pause: Pause, settings: Settings) -> None:
        self._fleet, self._broadcast = fleet, broadcast
        self._pause, self._settings = pause, settings
        self.unseen: set[Replica] = set()  # awaited, and not yet tried once
        self.startup_errors: dict[Replica, str] = {}

    def watch(self, replica: Replica, awaited: bool) -> None:
        poll_s = self._settings.poll_s
        self._fleet.repeat(self._look, poll_s, replica)
        self._fleet.repeat(self._mend, poll_s, self._broadcast.delivery.sweep, replica)
        if awaited:
            self.unseen.add(replica)

    async def first_look(self) -> None:
        """Wait until each replica has been tried once. Raises Misconfigured if one is wrong."""
        await self._fleet.until(lambda: not self.unseen, None)
        if self.startup_errors:
            raise Misconfigured("; ".join(self.startup_errors.values()))

    def set_aside(self, replica: Replica, why: str, standing: Standing = Standing.DOWN) -> None:
        """It gets no new work. Its open rollouts run on."""
        if replica.up:
            replica.standing, replica.why_down = standing, why
            self._pause.let_go(replica)
            self._broadcast.suspend(replica)
            self._fleet.event("down", replica, warning=f"is set aside: {why}")

    async def _look(self, replica: Replica) -> None:
        if replica.standing is Standing.SHUT_OUT:
            return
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
        await replica.ask("GET", "/health")
        info = await read_info(replica)
        others = {other: theirs for other, theirs in fleet.info.items() if other is not replica}
        if wrong := "; ".join(errors(info, self._settings.expected, others)):
            raise Misconfigured(wrong)
        await self._broadcast.delivery.check(replica)
        if fleet.info.get(replica) != info:
            fleet.info[replica] = info
            for warning in warnings(info, others):
                fleet.event("warning", replica, warning=warning)
        await self._pause.release(replica)
        await replica.make_a_token()  # /health stays 200 while an engine is stuck
        if self._broadcast.inspector:
            await self._broadcast.inspector.prepare(replica)
        await self._broadcast.reconcile(replica)  # drops what it has lost, before any rollout

    def _let_in(self, replica: Replica) -> None:
        replica.standing = Standing.UP
        replica.healthy_at = time.monotonic()
        self.startup_errors.pop(replica, None)
        was_warned_of = replica.why_down != NOT_REACHED
        log.log(logging.WARNING if was_warned_of else logging.INFO, "%s is in use", replica)
        self._fleet.event("up", replica)
        self._broadcast.catch_up(replica)

    def _keep_out(self, replica: Replica, error: Trouble | Misconfigured) -> None:
        misconfigured = isinstance(error, Misconfigured)
        denied = isinstance(error, Trouble) and error.status in (401, 403)
        why = f"{error} (is the token right?)" if denied else str(error)
        repeated = why == replica.why_down
        worked_lately = time.monotonic() - replica.healthy_at < REFUSAL_PATIENCE_S
        hopeless = misconfigured or (denied and repeated and not worked_lately)
        replica.standing = Standing.UNUSABLE if hopeless else Standing.DOWN
        replica.why_down = why
        if not repeated:
            starting = replica.healthy_at == float("-inf") and not (misconfigured or denied)
            self._fleet.event("waiting", replica, starting=starting, warning=f"is not in use: {why}")
        if misconfigured and not self._broadcast.live:
            self.startup_errors[replica] = f"{replica} {error}"

    async def _check_health(self, replica: Replica) -> None:
        try:
            await replica.ask("GET", "/health")
        except Trouble as trouble:
            unreachable = isinstance(trouble.__cause__, aiohttp.ClientConnectorError)
            silent = time.monotonic() - replica.healthy_at >= self._settings.silent_s
            # One failure proves little: it may be a DNS lookup, or this process stood still.
            if trouble.ours:
                self._fleet.warn_once(f"A replica could not be asked: {trouble}")
            elif replica.standing is Standing.UP:
                replica.standing = Standing.SUSPECT
            elif unreachable or silent:
                self.set_aside(replica, str(trouble))
        else:
            replica.healthy_at = time.monotonic()
            if replica.standing is Standing.SUSPECT:
                replica.standing = Standing.UP

    async def _mend(self, step: Callable[[Replica], Awaitable[None]], replica: Replica) -> None:
        """Make up for a load, an unload, a resume or a removal that the replica missed."""
        if replica.up:
            with self._fleet.surviving(), contextlib.suppress(Trouble):
                await step(replica)
