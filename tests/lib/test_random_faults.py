"""Random faults overlap on every replica, while a trainer syncs, an evaluation runs and rollouts flow.

In two seeds of three, a rival with the same names shares the replicas, and both proxies are killed and started again.
In every seed, a second script keeps trying to use the first one's proxy.

LORASYNC_FAULT_SEEDS=200 makes it long, and 100:200 runs the second half. Time is simulated, so a busy machine
changes nothing. A seed fixes the faults, but not quite how they interleave.
"""

import asyncio
import collections
import itertools
import os
import random
import shutil

import aiohttp
import pytest

from harness.clock import simulated_time
from harness.files import write_adapter
from harness.gateway import Fault
from harness.rig import QUICK, TOKEN, Rig, eventually
from lorasync.proxy.tenant import TRLS_FOLDER
from lorasync.sync import LoadError, Sync
from lorasync.sync.receiver import ROUTE
from lorasync.sync.versions import EVAL_PREFIX

SEEDS = range(*map(int, os.environ.get("LORASYNC_FAULT_SEEDS", "6").split(":")))
SYNCS, STALENESS = 10, 2
PATHS = ["/", "/health", "/metrics", "/v1/load", "/v1/unload", "/reset", "/v1/models", "/v1/completions", "/resume"]
DELIVERY_PATHS = [ROUTE, f"{ROUTE}/"] * 2


def folder_of(name):
    return name if name.startswith(EVAL_PREFIX) else f"{TRLS_FOLDER}/{name}"


class Client:
    """A trainer and its rollouts, with a proxy of its own. Every load has weights that no other has."""

    def __init__(self, rig, settings, weights, ignored_everywhere):
        self.rig, self.settings, self.weights = rig, settings, weights
        self.ignored_everywhere = ignored_everywhere  # every replica serves the base model for an adapter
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
        answer = await self.rig.load(name, weights, folder=folder_of(name), strength=1)
        if answer.status != 200:
            assert self.ignored_everywhere and "exactly as the base model" in answer.text, answer.text
            self.live.pop(name, None)
            return
        self.live[name] = weights
        if self.direct:  # a refill must not need it
            shutil.rmtree(self.rig.bucket / folder_of(name))

    async def unload(self, name):
        self.live.pop(name, None)
        await self.rig.unload(name)

    async def train(self, rng, restart_share):
        for number in range(1, SYNCS + 1):
            for name in [f"v{number}"] * rng.choice([1, 1, 2]):  # a resumed run uses a name again
                await self.rig.post("/pause?mode=keep")
                await self.load(name)
                if (answer := await self.rig.post("/resume")).status != 200:
                    assert self.ignored_everywhere, answer.text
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

    async def intrude(self, rng):
        """A second script, with the same names and weights that the first never loaded."""
        while not self.over:
            async with self.between_syncs:
                names = [name for name in self.live if not name.startswith(EVAL_PREFIX)]
                if names:  # or the proxy has just started, and is free for anyone
                    name = rng.choice(names)
                    load = self.rig.load(name, next(self.weights), folder=f"second/{folder_of(name)}", strength=1)
                    answer, _ = await asyncio.gather(load, self.ask_until_answered())
                    await self.ask(name)
                    assert answer.status == 400 and "Start one for each script" in answer.text, answer.text
            await asyncio.sleep(rng.uniform(0.5, 1.5))

    async def ask_until_answered(self):
        """The first script is still running, even if its training ends just now."""
        await asyncio.sleep(0.05)
        while (await self.rig.rollout("base")).status != 200:
            await asyncio.sleep(0.05)

    async def generate(self, rng):
        while not self.over:
            restarts = self.restarts
            try:
                if self.rig.proxy:
                    await self.ask(rng.choice(self.asked_for))
            except aiohttp.ClientError:
                assert restarts % 2 or restarts != self.restarts
            await asyncio.sleep(rng.uniform(0, 0.02))

    async def ask(self, name):
        acknowledged = self.forgotten | self.live
        answer = await self.rig.rollout(name)
        self.answers[answer.status] += 1
        if answer.status != 200:
            is_retired_evaluation = name.startswith(EVAL_PREFIX) and name not in self.live
            may_be_unknown = is_retired_evaluation or self.ignored_everywhere or self.restarts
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

    async def break_gateways(self, rng):
        while not self.over:
            gateway = rng.choice(self.rig.gateways)
            kind = rng.choice(["status", "reset", "lose_reply", "hang", "cut"])
            path = rng.choice(PATHS + DELIVERY_PATHS if self.direct else PATHS)
            fault = Fault(kind, path, status=rng.choice([401, 404, 429, 502, 503]), after_s=0.01)
            gateway.faults.append(fault)
            await asyncio.sleep(rng.uniform(0.02, 0.4))
            gateway.faults.remove(fault)

    async def break_replica(self, rng, replica):
        while not self.over:
            await asyncio.sleep(rng.uniform(0, 0.6))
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
        async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
            for client in self.clients:
                tasks.create_task(client.train(next(rngs), restart_share=0.3 * (len(self.clients) > 1)))
                for part in [client.evaluate, client.intrude, *[client.generate] * 4]:
                    tasks.create_task(part(next(rngs)))
            for replica in self.rig.replicas:
                tasks.create_task(self.break_gateways(next(rngs)))
                tasks.create_task(self.break_replica(next(rngs), replica))


def leave_old_files(rig):
    """An earlier attempt used the same folders, and the late mount still shows them."""
    mount = rig.replicas[2].mount
    lag_s, mount.lag_s = mount.lag_s, 0
    for number in range(1, SYNCS + 1):
        folder = rig.bucket / folder_of(f"v{number}")
        write_adapter(folder, effect=-number)
        mount.read_folder(folder)
    mount.lag_s = lag_s


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_invariant_holds_and_the_fleet_mends(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("lorasync.sync.courier.PIECE_BYTES", 300)  # three pieces an adapter
    with simulated_time():
        async with Rig(tmp_path) as rig:
            await weather_a_storm(rig, seed)


async def weather_a_storm(rig, seed):
    settings = {"grace_s": 0.05, "stall_s": 0.2, "silent_s": 0.1, "load_timeout_s": 100}
    settings["sync"] = "pause" if seed % 2 else "overlap"
    settings["transport"] = "direct" if seed % 5 in (2, 4) else "bucket"
    # Mostly without the policy check, which could hide a wrong replica from this test.
    settings["check_policy"] = seed % 7 in (3, 5)
    ignored_everywhere = seed % 7 == 5
    await rig.start(3, **settings)
    weights = itertools.count(1)
    clients = [Client(rig, settings, weights, ignored_everywhere)]
    if seed % 3:
        clients.append(Client(rig.rival(), settings, weights, ignored_everywhere))
        await clients[1].rig.new_proxy(**settings)
    if seed % 5 in (0, 1):
        rig.late(2, 0.1, miss_s=0.05, from_first_look=True)
        leave_old_files(rig)
    for replica in rig.replicas:
        replica.ignores_adapters = ignored_everywhere
    await Storm(rig, clients).blow(seed)

    for client in clients:
        assert client.answers[200] > 0
        await is_mended(client)
    if len(clients) == 1:  # nothing was left by a killed proxy
        await eventually(lambda: all(len(replica.adapters) == len(clients[0].live) for replica in rig.replicas))
        if clients[0].direct:
            await eventually(lambda: all(replica.on_disk() == replica.loaded_from() for replica in rig.replicas))


async def is_mended(client):
    rig = client.rig
    assert not rig.events("crashed"), rig.events("crashed")
    await eventually(lambda: not any(replica.paused for replica in rig.replicas))
    if client.ignored_everywhere:
        return
    await eventually(lambda: all(rig.serving(name) == {0, 1, 2} for name in client.live))
    for name, weights in client.live.items():
        model = rig.proxy.sync.model(name)
        await eventually(lambda model=model: all(model in replica.adapters for replica in rig.replicas))
        assert [replica.adapters[model][1] for replica in rig.replicas] == [weights] * 3
    assert not rig.events("barred")
    assert any(event["gap"] for event in rig.events("serving")) == client.settings["check_policy"]
    assert not any(replica.rollouts for replica in rig.proxy.fleet.replicas)


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_running_sync_keeps_its_plain_names(tmp_path, seed):
    """Plain names promise less: the owner must be heard. So no fault here hides its polls or empties a replica."""
    with simulated_time():
        async with Rig(tmp_path) as rig:
            await fight_over_names(rig, random.Random(seed))


async def fight_over_names(rig, rng):
    transport = rng.choice(["bucket", "direct"])
    await rig.start(2, transport=transport)
    await rig.stop_proxy()
    settings = {"transport": transport, "poll_s": 0.1, "retry_s": QUICK["retry_s"]}
    urls = [gateway.url for gateway in rig.gateways]
    syncs = [await rig.enter_async_context(Sync(urls, TOKEN, **settings)) for _ in range(2)]
    owners = {}  # each name's Sync, and its weights

    for weights in range(1, 9):
        sync, name = rng.choice(syncs), rng.choice(["v1", "v2"])
        kind = rng.choice(["status", "reset", "lose_reply"])
        path = rng.choice(["/v1/load", "/reset", "/v1/completions", ROUTE])
        rng.choice(rig.gateways).faults = [Fault(kind, path, times=rng.randrange(4))]
        rng.choice(rig.replicas).read_s = rng.uniform(0, 0.1)
        owner, _ = owners.get(name, (sync, None))
        try:
            await sync.load(name, write_adapter(rig.bucket / str(weights), weights))
        except LoadError as error:
            assert owner is not sync and "another running program" in str(error)
        else:
            assert owner is sync, "it took a name from a Sync that is running"
            owners[name] = sync, weights

        for name, (owner, own_weights) in owners.items():
            assert owner.servers(name) == urls
            for replica in rig.replicas:
                async with rig.session.post(replica.url + "/v1/completions", json={"model": name}) as reply:
                    answer = await reply.json()
                assert answer["weights"] == answer["cache_from"] == own_weights
