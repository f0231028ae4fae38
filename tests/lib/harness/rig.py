"""The real proxy before fake gateways and replicas, with every wait shortened."""

import asyncio
import contextlib
import copy
import itertools
import json
import os
from typing import NamedTuple
from unittest import mock

import aiohttp

from lorasync.proxy import Proxy, ProxyConfig
from lorasync.sync.receiver import FOLDER_ENV, SECRET_ENV

from .files import LateMount, write_adapter
from .gateway import Gateway
from .replica import FakeReplica

TOKEN = "gateway-secret-for-tests"
SECRET = "receiver-secret-for-tests"
QUICK = {"poll_s": 0.03, "retry_s": 0.01, "silent_s": 0.3, "stall_s": 1.0, "grace_s": 5, "load_timeout_s": 10}


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def replica(self):
        return int(self.headers["X-Lorasync-Replica"])


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


async def eventually(condition, timeout=20):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)


class Rig(contextlib.AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.bucket, self.folder = folder / "bucket", folder
        self.proxy = None
        self._prompts = itertools.count(1)

    async def start(self, replicas=2, *, wait=True, **config):
        os.environ["TEST_GATEWAY_TOKEN"] = TOKEN
        self.session = await self.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        direct = config.get("transport") == "direct"
        if isinstance(replicas, int):
            replicas = [FakeReplica(seed, receives=direct) for seed in range(replicas)]
        self.replicas, self.gateways = replicas, []
        if direct:
            self.enter_context(mock.patch.dict(os.environ, {SECRET_ENV: SECRET, FOLDER_ENV: str(self.folder / "own")}))
        for replica in self.replicas:
            await replica.start()
            self.push_async_callback(replica.stop)
            self.gateways.append(await self.enter_async_context(self.gateway_for(replica)))
            if direct:  # it sees nothing but its own disk
                self.late(len(self.gateways) - 1, float("inf"))
        self.push_async_callback(self.stop_proxy)
        await self.new_proxy(wait=wait, **config)
        return self

    async def new_proxy(self, wait=True, **config):
        await self.stop_proxy()
        settings = QUICK | {"replicas": [g.url for g in self.gateways], "token_env": "TEST_GATEWAY_TOKEN"} | config
        self.proxy = await Proxy(ProxyConfig(**settings)).__aenter__()
        fleet, watcher = self.proxy.fleet, self.proxy.sync.watcher
        await eventually(lambda: len(fleet.up) == len(self.replicas) if wait else not watcher.unseen)

    async def stop_proxy(self):
        if self.proxy:
            await self.proxy.__aexit__()
            self.proxy = None

    async def kill_proxy(self):
        """As kill -9 would: what it loaded stays on the replicas, and its files on the disk."""
        sync = self.proxy.sync
        sync.broadcast.retire = sync.broadcast.delivery.close = mock.AsyncMock()
        sync.broadcast.close, sync.pause.active = sync.fleet.close, False
        await self.stop_proxy()

    def rival(self):
        """Another client with a proxy of its own and another folder, for the same replicas. Call its `new_proxy`."""
        rival = copy.copy(self)
        rival.proxy, rival.bucket = None, self.bucket / "rival"
        self.push_async_callback(rival.stop_proxy)
        return rival

    def gateway_for(self, replica):
        return Gateway(replica, TOKEN)

    def late(self, index, lag_s, **options):
        self.replicas[index].mount = LateMount(self.bucket, lag_s, **options)

    async def call(self, method, path, **options):
        async with self.session.request(method, self.proxy.url + path, **options) as reply:
            return Answer(reply.status, await reply.text(), reply.headers)

    async def post(self, path, body=None):
        return await self.call("POST", path, json=body)

    async def load(self, name, effect=1.0, rank=1, folder=None, **options):
        return await self.load_from(name, write_adapter(self.bucket / (folder or name), effect, rank, **options))

    async def load_from(self, name, path):
        return await self.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "load_inplace": False})

    async def unload(self, name):
        return await self.post("/v1/unload_lora_adapter", {"lora_name": name})

    async def rollout(self, model, **fields):
        return await self.post("/v1/completions", {"model": model, "prompt": [next(self._prompts)] * 40} | fields)

    async def servers_of(self, model):
        """Who answers enough different prompts for every replica to get a turn."""
        answers = [await self.rollout(model) for _ in range(2 * len(self.replicas))]
        assert [answer.status for answer in answers] == [200] * len(answers), answers
        return {answer.replica for answer in answers}

    async def open_rollouts(self, model):
        """Two on each replica, which go on making tokens until `finish` or the end of `hold`."""
        for replica in self.replicas:
            replica.hold = True
        rollouts = [asyncio.create_task(self.rollout(model)) for _ in range(2 * len(self.replicas))]
        await eventually(lambda: all(replica.open == 2 for replica in self.replicas))
        return rollouts

    async def finish(self, rollouts):
        for replica in self.replicas:
            replica.hold = False
        return await asyncio.gather(*rollouts)

    def abandoned(self):
        return sum(count for (what, _), count in self.proxy.records.counts.items() if what == "abandoned")

    def serving(self, name):
        return {replica.index for replica in self.proxy.broadcast.live[name].servers()}

    def events(self, *kinds):
        return [event for event in self.proxy.records.events if event["event"] in kinds]
