"""Random faults overlap on every replica, while a trainer syncs, an evaluation runs and rollouts flow.

In two seeds of three, a rival with the same names shares the replicas, and both proxies are killed and started again.

LORASYNC_FAULT_SEEDS=200 makes it long. A seed fixes the faults, but not how they interleave.
"""

import asyncio
import collections
import itertools
import os
import random
import shutil

import aiohttp
import pytest

from harness.files import write_adapter
from harness.gateway import Fault
from harness.rig import eventually
from lorasync.sync.receiver import ROUTE
from lorasync.sync.versions import EVAL_PREFIX

SEEDS = range(int(os.environ.get("LORASYNC_FAULT_SEEDS", "6")))
SYNCS, STALENESS = 5, 1
PATHS = ["/", "/health", "/metrics", "/v1/load", "/v1/unload", "/reset", "/v1/models", "/v1/completions", "/resume"]
DELIVERY_PATHS = [ROUTE, f"{ROUTE}/"] * 2


class Client:
    """A trainer and its rollouts, with a proxy of its own. Every load has weights that no other has."""

    def __init__(self, rig, settings, weights):
        self.rig, self.settings, self.weights = rig, settings, weights
        self.direct = settings["transport"] == "direct"
        self.name_of = {0: "base"}
        self.live = {}  # the weights of each name's last acknowledged load
        self.forgotten = {}  # the same, from before the proxy's restart
        self.asked_for = ["base"]  # the names in use, and some that have been unloaded
        self.answers = collections.Counter()
        self.restarts = 0
        self.between_syncs = asyncio.Lock()
        self.over = False

    async def load(self, name):
        weights = next(self.weights)
        self.name_of[weights] = name
        answer = await self.rig.load(name, weights, strength=1)
        if answer.status != 200:  # every replica that is up may be the one that ignores adapters
            assert self.settings["check_policy"] and "exactly as the base model" in answer.text, answer.text
            self.live.pop(name, None)
            return
        self.live[name] = weights
        if self.direct:  # a refill must not need it
            shutil.rmtree(self.rig.bucket / name)

    async def unload(self, name):
        self.live.pop(name, None)
        await self.rig.unload(name)

    async def train(self, rng, restart_share):
        for number in range(1, SYNCS + 1):
            for name in [f"v{number}"] * rng.choice([1, 1, 2]):  # a resumed run uses a name again
                await self.rig.post("/pause?mode=keep")
                await self.load(name)
                if (await self.rig.post("/resume")).status != 200:
                    self.live.pop(name, None)
                self.asked_for = [*self.asked_for[-STALENESS - 2 :], name]
                await asyncio.sleep(rng.uniform(0, 0.1))
            await self.unload(f"v{number - STALENESS - 1}")
            if number < SYNCS and rng.random() < restart_share:
                await self.restart(rng)
        self.over = True

    async def restart(self, rng):
        async with self.between_syncs:
            self.restarts += 1
            await self.rig.kill_proxy()
            await self.rig.new_proxy(wait=False, **self.settings)
            self.forgotten |= self.live
            self.live = {}
            self.restarts += 1
        await asyncio.sleep(rng.uniform(0, 0.2))

    async def evaluate(self, rng):
        for number in itertools.takewhile(lambda _: not self.over, itertools.count()):
            name = f"{EVAL_PREFIX}{number}"
            async with self.between_syncs:
                await self.load(name)
                await self.ask(name)
                await asyncio.gather(self.ask(name), self.unload(name))
            await asyncio.sleep(rng.uniform(0, 0.2))

    async def generate(self, rng):
        while not self.over:
            restarts = self.restarts
            try:
                if self.rig.proxy:
                    await self.ask(rng.choice(self.asked_for))
            except aiohttp.ClientError:
                assert restarts % 2 or restarts != self.restarts
            await asyncio.sleep(rng.uniform(0, 0.1))

    async def ask(self, name):
        acknowledged = self.forgotten | self.live
        answer = await self.rig.rollout(name)
        self.answers[answer.status] += 1
        if answer.status != 200:
            may_be_unknown = self.restarts or name.startswith(EVAL_PREFIX) or self.settings["check_policy"]
            assert answer.status >= 500 or may_be_unknown, (name, answer.text)
            return
        served, weights = answer.json["model"], answer.json["weights"]
        assert self.name_of.get(weights) == served, "the weights of another name, another client or the base model"
        assert weights >= acknowledged.get(served, 0), "weights that a later load had replaced"
        assert answer.json["cache_from"] == weights, "a cache left by other weights"
        if served != name:
            assert name not in self.live and name[0] == served[0] == "v" and int(served[1:]) > int(name[1:])
            assert answer.headers["X-Lorasync-Served-Model"] == served


class Storm:
    def __init__(self, rig, clients):
        self.rig, self.clients, self.direct = rig, clients, clients[0].direct

    @property
    def over(self):
        return all(client.over for client in self.clients)

    async def goes_on(self):
        """Waits while a client has no replica left. On a slow machine, none would ever get back in."""
        while not self.over and not all(client.rig.proxy and client.rig.proxy.fleet.up for client in self.clients):
            await asyncio.sleep(0.05)
        return not self.over

    async def break_gateways(self, rng):
        while await self.goes_on():
            gateway = rng.choice(self.rig.gateways)
            kind = rng.choice(["status", "reset", "lose_reply", "hang", "cut"])
            path = rng.choice(PATHS + DELIVERY_PATHS if self.direct else PATHS)
            fault = Fault(kind, path, status=rng.choice([401, 404, 429, 502, 503]), after_s=0.01)
            gateway.faults.append(fault)
            await asyncio.sleep(rng.uniform(0.02, 0.4))
            gateway.faults.remove(fault)

    async def break_replica(self, rng, replica):
        while await self.goes_on():
            await asyncio.sleep(rng.uniform(0, 1))
            what, seconds = rng.choice(["alive", "stuck", "hold", "read_s"]), rng.uniform(0, 0.4)
            if what == "alive":
                await replica.stop()
                await asyncio.sleep(seconds)
                await replica.start()
            else:
                setattr(replica, what, seconds)
                await asyncio.sleep(seconds)
                setattr(replica, what, 0)

    async def blow(self, seed):
        rngs = (random.Random(f"{seed}-{number}") for number in itertools.count())
        async with asyncio.timeout(240), asyncio.TaskGroup() as tasks:
            for client in self.clients:
                tasks.create_task(client.train(next(rngs), restart_share=0.3 * (len(self.clients) > 1)))
                for part in [client.evaluate, *[client.generate] * 3]:
                    tasks.create_task(part(next(rngs)))
            for replica in self.rig.replicas:
                tasks.create_task(self.break_gateways(next(rngs)))
                tasks.create_task(self.break_replica(next(rngs), replica))


def leave_old_files(rig):
    """An earlier attempt used the same folders, and the late mount still shows them."""
    mount = rig.replicas[2].mount
    lag_s, mount.lag_s = mount.lag_s, 0
    for number in range(1, SYNCS + 1):
        write_adapter(rig.bucket / f"v{number}", effect=-number)
        mount.read_folder(rig.bucket / f"v{number}")
    mount.lag_s = lag_s


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_invariant_holds_and_the_fleet_mends(rig, seed, monkeypatch):
    settings = {"grace_s": 0.05, "stall_s": 0.2, "silent_s": 0.1, "poll_s": 0.1, "retry_s": 0.05, "load_timeout_s": 100}
    settings["sync"] = "pause" if seed % 2 else "overlap"
    settings["transport"] = "direct" if seed % 5 in (2, 4) else "bucket"
    # Mostly without the policy check, which could hide a wrong replica from this test.
    settings["check_policy"] = seed % 7 in (3, 5)
    ignored_everywhere = seed % 7 == 5
    monkeypatch.setattr("lorasync.proxy.forward.WAIT_FOR_A_COPY_S", 1)
    # On a slow machine, faults take long enough to pass for a gateway's time limit.
    monkeypatch.setattr("lorasync.proxy.abandoned.CUTS_IN_A_ROW", 1000)
    monkeypatch.setattr("lorasync.sync.courier.PIECE_BYTES", 300)  # three pieces an adapter
    await rig.start(3, **settings)
    weights = itertools.count(1)
    clients = [Client(rig, settings, weights)]
    if seed % 3:
        clients.append(Client(rig.rival(), settings, weights))
        await clients[1].rig.new_proxy(**settings)
    if seed % 5 in (0, 1):
        rig.late(2, 0.1, miss_s=0.05)
        leave_old_files(rig)
    for replica in rig.replicas:
        replica.ignores_adapters = ignored_everywhere
    await Storm(rig, clients).blow(seed)

    for client in clients:
        assert client.answers[200] > 0
        await is_mended(client, ignored_everywhere)
    if len(clients) == 1:  # nothing was left by a killed proxy
        await eventually(lambda: all(len(replica.adapters) == len(clients[0].live) for replica in rig.replicas))
        if clients[0].direct:
            await eventually(lambda: all(replica.on_disk() == replica.loaded_from() for replica in rig.replicas))


async def is_mended(client, ignored_everywhere):
    rig = client.rig
    assert not rig.events("crashed"), rig.events("crashed")
    await eventually(lambda: not any(replica.paused for replica in rig.replicas))
    if ignored_everywhere:
        return
    await eventually(lambda: all(rig.serving(name) == {0, 1, 2} for name in client.live))
    for name, weights in client.live.items():
        model = rig.proxy.sync.model(name)
        await eventually(lambda model=model: all(model in replica.adapters for replica in rig.replicas))
        assert [replica.adapters[model][1] for replica in rig.replicas] == [weights] * 3
    assert not rig.events("barred")
    assert any(event["gap"] for event in rig.events("serving")) == client.settings["check_policy"]
    assert not any(replica.rollouts for replica in rig.proxy.fleet.replicas)
