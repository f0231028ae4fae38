"""A rollout's way through the proxy: who serves it, and what happens when that one fails."""

import asyncio
import time
from collections.abc import Collection
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from ..sync import Sync
from ..sync.fleet import since
from ..sync.replica import TRANSPORT_ERRORS, Replica, Standing, Trouble, describe
from ..sync.versions import Version
from . import bodies
from .abandoned import OPEN_AFTER_S, Abandoned
from .records import Records
from .router import Decision, Router
from .targets import Target, candidates, find, is_coming

WAIT_FOR_A_COPY_S = 15.0
EXTRA_TRIES = 3


def error_reply(status: int, message: str) -> web.Response:
    """An error in vLLM's shape."""
    kind = "BadRequestError" if status < 500 else "ServiceUnavailableError"
    if status == 404:
        kind = "NotFoundError"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return web.json_response({"error": error}, status=status)


class Forwarder:
    """Sends each rollout to one replica, and to another if that fails."""

    def __init__(self, sync: Sync, router: Router, records: Records) -> None:
        self._sync, self._fleet = sync, sync.fleet
        self._router, self._records = router, records
        self.abandoned = Abandoned(sync, records)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        as_sent = await request.read()
        rollout = bodies.Rollout(request.path, as_sent)
        is_eval = request.headers.get("X-Lorasync-Purpose") == "eval"
        failures: dict[Replica, str] = {}
        for attempt in range(1, len(self._fleet.replicas) + EXTRA_TRIES + 1):
            target = find(self._sync, rollout.model)
            if failures.keys() >= set(target.replicas):  # nobody is left who has not failed
                await self._wait(rollout.model, 0.1 * attempt if target.replicas else 0)
                target = find(self._sync, rollout.model)
            if not target.replicas:
                return self._nobody(rollout.model)
            if is_eval and target.model != rollout.model:  # a score of other weights would be wrong
                return error_reply(404, f"The model `{rollout.model}` has been unloaded.")

            # No await from here until the rollout is open on its replica, so `target` still holds.
            decision = self._route(rollout, target, failures)
            replica = self._fleet.replicas[decision.replica]
            row: dict[str, Any] = {"replica": replica.index, "model": target.model, "decision": decision.kind}
            if target.model != rollout.model:
                row["asked_for"] = rollout.model
            if is_eval:
                row["purpose"] = "eval"
            body = rollout.with_model(target.version.model) if target.version else as_sent
            started = time.monotonic()
            try:
                response = await self._send(request, body, replica, target, row)
            except Trouble as trouble:
                if trouble.ours:
                    self._fleet.warn_once(f"A rollout could not be sent: {trouble}")
                    return error_reply(503, f"The proxy could not send the rollout: {trouble}")
                failures[replica] = str(trouble)
                self._note_failure(replica, trouble, since(started))
            else:
                row.update(tries=attempt, status=response.status, seconds=since(started))
                self.abandoned.note_answer(replica, row["seconds"])
                self._record(row)
                return response
        reasons = [f"{replica}: {why}" for replica, why in failures.items()]
        return error_reply(502, "The rollout failed on " + "; ".join(reasons))

    async def _wait(self, model: str | None, back_off_s: float) -> None:
        """Back off, and then wait for a copy if one is on its way."""
        sync, fleet = self._sync, self._fleet

        def is_settled() -> bool:
            return bool(find(sync, model).replicas) or not is_coming(sync, model)

        await asyncio.sleep(back_off_s)
        while not await fleet.until(is_settled, WAIT_FOR_A_COPY_S):
            # A copy cannot be checked during a pause, and a slow load makes a long one.
            if not any(replica.paused for replica in fleet.up):
                return

    def _route(self, rollout: bodies.Rollout, target: Target, failed: Collection[Replica]) -> Decision:
        untried = [replica for replica in target.replicas if replica not in failed]
        trusted = [replica for replica in untried if replica.standing is Standing.UP]
        choices = trusted or untried or target.replicas
        load = {replica.index: len(replica.rollouts) for replica in choices}
        weights = target.version.id if target.version else target.model
        return self._router.route(rollout.prompt, load, namespace=(weights, rollout.cache_salt))

    def _nobody(self, model: str | None) -> web.Response:
        if self._fleet.up and not candidates(self._sync, model):
            cause = "This proxy serves only what was loaded through it since it started"
            return error_reply(404, f"The model `{str(model)[:256]}` does not exist. {cause}.")
        version = self._sync.broadcast.live.get(model or "")
        why = self._sync.broadcast.why_lacking(version)
        return error_reply(503, f"No replica can serve this rollout now. {why}")

    async def _send(
        self, request: web.Request, body: bytes, replica: Replica, target: Target, row: dict[str, Any]
    ) -> web.StreamResponse:
        """One try. Raises Trouble if another may work."""
        query = request.rel_url.raw_query_string
        url = URL(replica.url + request.path + (f"?{query}" if query else ""), encoded=True)
        headers = {"X-Lorasync-Replica": str(replica.index)}
        if "asked_for" in row:
            headers["X-Lorasync-Served-Model"] = URL.build(path=str(target.model)).raw_path
        stream, started = None, time.monotonic()
        try:
            async with asyncio.timeout(None) as deadline:  # `Replica.interrupt` moves it to now
                replica.rollouts[deadline] = target.model or ""
                async with replica.request("POST", url, body) as reply:
                    kind = reply.headers.get("Content-Type", "application/json")
                    headers["Content-Type"] = kind
                    if reply.status == 200 and kind.startswith("text/event-stream"):
                        stream = web.StreamResponse(headers=headers)
                        async for line in reply.content:
                            await stream.prepare(request)  # until then, the rollout can be retried
                            await stream.write(_renamed(line, target.version))
                        replica.note_answer()
                        return stream
                    content = await reply.read()
        except TRANSPORT_ERRORS as error:
            if stream is None or not stream.prepared:
                raise Trouble(describe(error)) from error
            self.abandoned.add(replica, since(started), by_proxy=deadline.expired())
            if request.transport:  # too late to retry, and a clean end would look whole
                request.transport.close()
            return stream
        finally:
            del replica.rollouts[deadline]
        if reply.status != 200:
            return self._refusal(replica, target, reply.status, content)
        usage = bodies.usage(content)
        replica.note_answer()
        details = usage.prompt_tokens_details
        row["prompt_tokens"] = usage.prompt_tokens
        row["cached_tokens"] = details and details.get("cached_tokens")
        row["completion_tokens"] = usage.completion_tokens
        return web.Response(body=_renamed(content, target.version), headers=headers)

    def _refusal(self, replica: Replica, target: Target, status: int, content: bytes) -> web.Response:
        """Pass on what vLLM holds against the request itself. All else is trouble that may pass."""
        reply = replica.reply(status, content)
        invalid = status in (400, 422) and reply.error
        if invalid or status == 413 or reply.no_such_route:
            if reply.masked(reply.text) != reply.text:
                return error_reply(status, str(reply))
            return web.Response(status=status, text=reply.text, content_type="application/json")
        if status == 404 and reply.error and target.version:
            self._sync.broadcast.lost(target.version, replica)
        raise Trouble(str(reply))

    def _note_failure(self, replica: Replica, trouble: Trouble, age_s: float) -> None:
        self._records.counts["retried", replica.index] += 1
        replica.note_failure()
        taken_back = isinstance(trouble.__cause__, TimeoutError)  # only the proxy sets a deadline
        connected = not isinstance(trouble.__cause__, aiohttp.ClientConnectorError)
        aborted = trouble.status == 200
        if taken_back or aborted:
            self.abandoned.add(replica, age_s, by_proxy=taken_back)
        elif connected and age_s >= OPEN_AFTER_S:
            self.abandoned.add(replica, age_s, by_proxy=False)
            self.abandoned.note_cut(replica, age_s)

    def _record(self, row: dict[str, Any]) -> None:
        counts, replica = self._records.counts, row["replica"]
        counts[row["decision"], replica] += 1
        counts["substituted", replica] += "asked_for" in row
        for key in ("prompt_tokens", "cached_tokens"):
            counts[key, replica] += row.get(key) or 0
        self._records.add("routing", row)


def _renamed(reply: bytes, version: Version | None) -> bytes:
    """A reply names its model once, and the client knows only its own name for it."""
    if not version:
        return reply
    return reply.replace(b'"%b"' % version.model.encode(), msgspec.json.encode(version.name), 1)
