"""A rollout's way through the proxy: who may serve it, who does, and what happens when that one fails."""

import asyncio
import time
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web
from yarl import URL

from ..sync import Broadcast, Replica
from ..sync.fleet import Fleet
from ..sync.replica import TRANSPORT_ERRORS, Trouble, describe
from ..sync.versions import Version
from . import bodies
from .records import Records
from .router import Router

WAIT_FOR_A_COPY_S = 15.0  # longer than a pause's lease, after which the policy check can run
EXTRA_TRIES = 3


def error_reply(status: int, message: str) -> web.Response:
    """An error in vLLM's shape."""
    kind = "NotFoundError" if status == 404 else "BadRequestError" if status < 500 else "ServiceUnavailableError"
    return web.json_response(
        {"error": {"message": message, "type": kind, "param": None, "code": status}}, status=status
    )


class _Target(NamedTuple):
    model: str | None
    version: Version | None  # None for the base model, and for adapters that were loaded without this proxy
    replicas: list[Replica]


class Forwarder:
    def __init__(self, fleet: Fleet, broadcast: Broadcast, router: Router, records: Records) -> None:
        self._fleet, self._broadcast, self._router, self._records = fleet, broadcast, router, records

    async def handle(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        rollout = bodies.ROLLOUT_ROUTES[request.path](body)
        failures: dict[Replica, str] = {}
        for attempt in range(1, len(self._fleet.replicas) + EXTRA_TRIES + 1):
            target = self._target(rollout.model)
            if target.replicas and all(replica in failures for replica in target.replicas):
                await asyncio.sleep(0.1 * attempt)
                target = self._target(rollout.model)
            if not target.replicas and self._fleet.up and self._known(rollout.model):
                await self._fleet.until(
                    lambda: self._target(rollout.model).replicas or not self._fleet.up, WAIT_FOR_A_COPY_S
                )
                target = self._target(rollout.model)
            if not target.replicas:
                return self._nobody(rollout.model)

            # No await from here until the rollout is registered on its replica, so `target` still holds then.
            choices = [replica for replica in target.replicas if replica not in failures] or target.replicas
            namespace = (target.version.serial if target.version else target.model, rollout.cache_salt)
            decision = self._router.route(rollout.prompt, {r.index: len(r.rollouts) for r in choices}, namespace)
            replica = self._fleet.replicas[decision.replica]
            row = {"replica": replica.index, "model": target.model, "decision": decision.kind, "tries": attempt}
            sent = body
            if target.model != rollout.model:
                row["asked_for"] = rollout.model
                sent = bodies.with_model(body, str(target.model))
            started = time.monotonic()
            try:
                response = await self._send(request, sent, replica, target, row)
            except Trouble as trouble:
                failures[replica] = str(trouble)
                self._records.counts["retried", replica.index] += 1
                continue
            self._record(row | {"status": response.status, "seconds": round(time.monotonic() - started, 4)})
            return response
        return error_reply(502, "The rollout failed on " + "; ".join(f"{r}: {why}" for r, why in failures.items()))

    def _target(self, model: str | None) -> _Target:
        broadcast = self._broadcast
        if not model:
            return _Target(model, None, self._fleet.up)
        if version := broadcast.live.get(model):
            return _Target(model, version, version.servers())
        if model not in broadcast.retired:
            return _Target(model, None, [replica for replica in self._fleet.up if model in replica.listed])
        if broadcast.retired[model]:
            # A retry that outlasted its version. TRL drops the sample as stale, whereas an error would end the run.
            for version in reversed(broadcast.live.values()):
                if servers := version.servers():
                    return _Target(version.name, version, servers)
        return _Target(model, None, [])

    def _known(self, model: str | None) -> bool:
        if model in self._broadcast.retired:
            return bool(self._broadcast.retired[model] and self._broadcast.live)
        return model in self._broadcast.live or any(model in replica.listed for replica in self._fleet.replicas)

    def _nobody(self, model: str | None) -> web.Response:
        if self._fleet.up and not self._known(model):
            return error_reply(404, f"The model `{str(model)[:256]}` does not exist.")
        reasons = [f"{r}: {'does not serve it yet' if r.up else r.why_down}" for r in self._fleet.replicas]
        return error_reply(503, f"No replica can serve this rollout now. {'; '.join(reasons)}")

    async def _send(
        self, request: web.Request, body: bytes, replica: Replica, target: _Target, row: dict[str, Any]
    ) -> web.StreamResponse:
        query = request.rel_url.raw_query_string
        url = URL(replica.url + request.path + (f"?{query}" if query else ""), encoded=True)
        headers = {"X-Lorasync-Replica": str(replica.index)}
        if "asked_for" in row:
            headers["X-Lorasync-Served-Model"] = URL.build(path=str(target.model)).raw_path
        stream = None
        try:
            async with asyncio.timeout(None) as deadline:  # `Replica.interrupt` moves it to now
                replica.rollouts[deadline] = target.model or ""
                try:
                    upstream = replica.session.post(url, data=body, headers=replica.headers, allow_redirects=False)
                    async with upstream as reply:
                        headers["Content-Type"] = reply.headers.get("Content-Type", "application/json")
                        if reply.status == 200 and headers["Content-Type"].startswith("text/event-stream"):
                            stream = web.StreamResponse(headers=headers)
                            return await _relay(request, reply, stream)
                        content = await reply.read()
                finally:
                    del replica.rollouts[deadline]
        except TRANSPORT_ERRORS as error:
            if stream is None or not stream.prepared:
                raise Trouble(describe(error)) from error
            if request.transport:  # too late to retry, and a clean end would pass for a whole answer
                request.transport.close()
            return stream
        if reply.status != 200:
            return self._refusal(replica, target, reply.status, content)
        usage = bodies.usage(content)
        replica.answered += 1
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        row.update(prompt_tokens=usage.prompt_tokens, cached_tokens=cached, completion_tokens=usage.completion_tokens)
        return web.Response(body=content, headers=headers)

    def _refusal(self, replica: Replica, target: _Target, status: int, content: bytes) -> web.Response:
        """Pass on what vLLM holds against the request itself. All else is the replica's or its gateway's trouble."""
        reply = replica.reply(status, content)
        if (status in (400, 422) and reply.error) or status == 413 or reply.no_such_route:
            return web.Response(status=status, text=reply.text, content_type="application/json")
        if status == 404 and reply.error and target.version:
            self._broadcast.lost(target.version, replica)
        raise Trouble(str(reply))

    def _record(self, row: dict[str, Any]) -> None:
        counts, replica = self._records.counts, row["replica"]
        counts[row["decision"], replica] += 1
        counts["substituted", replica] += "asked_for" in row
        for key in ("prompt_tokens", "cached_tokens"):
            counts[key, replica] += row.get(key) or 0
        self._records.add("routing", row)


async def _relay(request: web.Request, reply: aiohttp.ClientResponse, stream: web.StreamResponse) -> web.StreamResponse:
    chunk = await reply.content.readany()  # until the first one is sent on, the rollout can still be retried
    await stream.prepare(request)
    while chunk:
        await stream.write(chunk)
        chunk = await reply.content.readany()
    return stream
