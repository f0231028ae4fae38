"""One address for TRL before several vLLM replicas. Notebooks 03 and 05 build it."""

import argparse
import asyncio
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import aiohttp
from aiohttp import web


class Fleet:
    """The replicas. `route` picks one, given a rollout and how busy each is."""

    def __init__(self, urls: list[str], token: str, route: Callable) -> None:
        self.urls, self.token, self.route = urls, token, route
        self.busy = [0] * len(urls)  # requests sent, and not yet answered
        self.tries = 1200  # so a load waits five minutes for the bucket

    async def send(self, method: str, url: str, body: object = None) -> web.Response:
        headers = {"Authorization": f"Bearer {self.token}"}
        try:
            async with aiohttp.request(method, url, json=body, headers=headers) as got:
                content, kind = await got.read(), got.content_type
        except (aiohttp.ClientError, TimeoutError):
            return web.Response(status=502, text=f"No answer from {url}")
        return web.Response(status=got.status, body=content, content_type=kind)


async def forward(fleet: Fleet, request: web.Request) -> web.Response:
    """A rollout goes to one replica, and to the others only if that one fails."""
    body = await request.json()
    chosen = fleet.route(body, fleet.busy)
    for replica in [*range(chosen, len(fleet.urls)), *range(chosen)]:
        fleet.busy[replica] += 1
        try:
            reply = await fleet.send("POST", fleet.urls[replica] + request.path, body)
        finally:  # also when TRL hangs up
            fleet.busy[replica] -= 1
        if reply.status < 500:
            break
    return reply


async def broadcast(fleet: Fleet, request: web.Request) -> web.Response:
    """Every replica gets the call, with its query. TRL gets the highest status."""
    body = await request.json() if request.body_exists else None
    calls = [fleet.send(request.method, u + request.path_qs, body) for u in fleet.urls]
    return max(await asyncio.gather(*calls), key=lambda reply: reply.status)


async def load(fleet: Fleet, request: web.Request) -> web.Response:
    """All replicas load the adapter, or none keeps it."""
    body = await request.json()

    async def keep_trying(url: str) -> web.Response:
        for _ in range(fleet.tries):
            reply = await fleet.send("POST", url + request.path, body)
            if reply.status not in (404, 500):  # no folder yet, or half of one
                break
            await asyncio.sleep(0.25)
        return reply

    replies = await asyncio.gather(*map(keep_trying, fleet.urls))
    worst = max(replies, key=lambda reply: reply.status)
    if worst.status != 200:
        for url, reply in zip(fleet.urls, replies, strict=True):
            if reply.status == 200:
                await fleet.send("POST", url + "/v1/unload_lora_adapter", body)
        worst.set_status(502)  # TRL would blame a 404 on a server setting
    return worst


@web.middleware
async def no_web_pages(request: web.Request, handler: Callable) -> web.Response:
    """Any page in your browser can post to this port, and so use your token."""
    is_local = request.url.host in ("127.0.0.1", "localhost")
    if "Origin" in request.headers or not is_local:
        return web.Response(status=403, text="Web pages may not use this proxy")
    return await handler(request)


def make_app(fleet: Fleet) -> web.Application:
    app = web.Application(middlewares=[no_web_pages])
    app.router.add_post("/v1/completions", partial(forward, fleet))
    app.router.add_post("/v1/load_lora_adapter", partial(load, fleet))
    for path in ("/pause", "/resume", "/v1/unload_lora_adapter"):
        app.router.add_post(path, partial(broadcast, fleet))
    for path in ("/health", "/server_info", "/v1/models"):
        app.router.add_get(path, partial(broadcast, fleet))
    return app


def block_hashes(prompt: list[int], size: int, adapter: str) -> list[int]:
    """A hash for each whole block, which also covers all that comes before it."""
    hashes = [hash(adapter)]
    for end in range(size, len(prompt) + 1, size):
        hashes.append(hash((hashes[-1], *prompt[end - size : end])))
    return hashes[1:]


def choose(matched: list[int], common: int, busy: list[int], imbalance: int) -> int:
    """The published rule. Returns the number of a replica."""
    replicas = range(len(busy))
    idlest = min(replicas, key=lambda i: busy[i])
    best = min(replicas, key=lambda i: (-matched[i], busy[i]))
    has_room = busy[best] - busy[idlest] <= imbalance
    return best if matched[best] > common and has_room else idlest


class Router:
    """Remembers where each block went, and never forgets."""

    def __init__(self, rule: Callable, size: int = 16, imbalance: int = 8) -> None:
        self.rule, self.size, self.imbalance = rule, size, imbalance
        self.served_by: dict[int, set[int]] = defaultdict(set)
        self.followed_by: dict[int, set[int]] = defaultdict(set)

    def route(self, body: dict, busy: list[int]) -> int:
        hashes = block_hashes(body["prompt"], self.size, body["model"])
        matched, common = [0] * len(busy), 0
        for depth, block in enumerate(hashes, 1):
            for replica in self.served_by[block]:
                matched[replica] = depth
            everywhere = len(self.served_by[block]) == len(busy)
            if everywhere or len(self.followed_by[block]) > 1:
                common = depth
        chosen = self.rule(matched, common, busy, self.imbalance)
        for depth, block in enumerate(hashes, 1):
            self.served_by[block].add(chosen)
            self.followed_by[block].update(hashes[depth : depth + 1])  # the next one
        return chosen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--replica", action="append", required=True, metavar="URL")
    parser.add_argument("--token-env", required=True, metavar="NAME")
    args = parser.parse_args()
    if not (token := os.environ.get(args.token_env)):
        parser.error("the variable that --token-env names is not set")
    safe = ("https://", "http://127.0.0.1:", "http://localhost:")
    if token.startswith("hf_") and not all(u.startswith(safe) for u in args.replica):
        parser.error("a Hub token may go to another machine only over https")
    app = make_app(Fleet(args.replica, token, Router(choose).route))
    web.run_app(app, host="127.0.0.1", port=args.port, handler_cancellation=True)
