"""Random faults overlap on every replica, while a trainer syncs, an evaluation runs and rollouts flow.

LORASYNC_FAULT_SEEDS=200 makes it long. A seed fixes the faults, but not how they interleave.
"""

import asyncio
import collections
import itertools
import os
import random
import shutil

import pytest

from harness.gateway import Fault
from harness.rig import eventually
from lorasync.sync.receiver import ROUTE
from lorasync.sync.versions import EVAL_PREFIX

SEEDS = range(int(os.environ.get("LORASYNC_FAULT_SEEDS", "4")))  # the fourth has the policy check on
SYNCS, STALENESS = 10, 2
PATHS = ["/", "/health", "/metrics", "/v1/load", "/v1/unload", "/reset", "/v1/models", "/v1/completions", "/resume"]
DELIVERY_PATHS = [ROUTE, f"{ROUTE}/"] * 2


class Storm:
    def __init__(self, rig, seed):
        self.rig, self.seed = rig, seed
        self.direct = rig.proxy.config.transport == "direct"
        self.weights = itertools.count(1)
        self.name_of = {0: "base"}  # every load has weights of its own
        self.live = {}  # the weights of each name's last acknowledged load
        self.asked_for = ["base"]  # the names in use, and some that have been unloaded
        self.answers = collections.Counter()
        self.over = False

    async def load(self, name):
        weights = next(self.weights)
        self.name_of[weights] = name
        answer = await self.rig.load(name, weights)
        assert answer.status == 200, answer.text
        self.live[name] = weights
        if self.direct:  # a refill must not need it
            shutil.rmtree(self.rig.bucket / name)

    async def unload(self, name):
        self.live.pop(name, None)
        await self.rig.unload(name)

    async def train(self, rng):
        for number in range(1, SYNCS + 1):
            for name in [f"v{number}"] * rng.choice([1, 1, 2]):  # a resumed run uses a name again
                await self.rig.post("/pause?mode=keep")
                await self.load(name)
                await self.rig.post("/resume")
                self.asked_for = [*self.asked_for[-STALENESS - 2 :], name]
                await asyncio.sleep(rng.uniform(0, 0.1))
            await self.unload(f"v{number - STALENESS - 1}")
        self.over = True

    async def evaluate(self, rng):
        for number in itertools.takewhile(lambda _: not self.over, itertools.count()):
            name = f"{EVAL_PREFIX}{number}"
            await self.load(name)
            await self.ask(name)
            await asyncio.gather(self.ask(name), self.unload(name))
            await asyncio.sleep(rng.uniform(0, 0.2))

    async def generate(self, rng):
        while not self.over:
            await self.ask(rng.choice(self.asked_for))
            await asyncio.sleep(rng.uniform(0, 0.02))

    async def ask(self, name):
        acknowledged = dict(self.live)
        answer = await self.rig.rollout(name)
        self.answers[answer.status] += 1
        if answer.status != 200:
            unloaded_evaluation = name.startswith(EVAL_PREFIX) and name not in self.live
            assert answer.status >= 500 or unloaded_evaluation, (name, answer.text)
            return
        served, weights = answer.json["model"], answer.json["weights"]
        assert self.name_of[weights] == served, "another name's weights"
        assert weights >= acknowledged.get(served, 0), "weights that a later load had replaced"
        assert answer.json["cache_from"] == weights, "a cache left by other weights"
        if served != name:
            assert name not in self.live and name[0] == served[0] == "v" and int(served[1:]) > int(name[1:])
            assert answer.headers["X-Lorasync-Served-Model"] == served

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

    async def blow(self):
        rngs = (random.Random(f"{self.seed}-{number}") for number in itertools.count())
        parts = [self.train, self.evaluate, *[self.generate] * 4, *[self.break_gateways] * 3]
        async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
            for part in parts:
                tasks.create_task(part(next(rngs)))
            for replica in self.rig.replicas:
                tasks.create_task(self.break_replica(next(rngs), replica))


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_invariant_holds_and_the_fleet_mends(rig, seed, monkeypatch):
    # Mostly without the policy check, which could hide a wrong replica from this test.
    settings = {"sync": ["overlap", "pause"][seed % 2], "check_policy": seed % 4 == 3}
    settings["transport"] = "direct" if seed % 3 == 2 else "bucket"
    monkeypatch.setattr("lorasync.sync.courier.PIECE_BYTES", 200)  # three pieces an adapter
    await rig.start(3, grace_s=0.05, stall_s=0.2, silent_s=0.1, load_timeout_s=100, **settings)
    if seed % 3 == 0:
        rig.late(2, 0.1, miss_s=0.05)
    storm = Storm(rig, seed)
    await storm.blow()
    assert storm.answers[200] > 0

    def mended(replica):
        return {name: held[1] for name, held in replica.adapters.items()} == storm.live and not replica.paused

    await eventually(lambda: all(map(mended, rig.replicas)))
    await eventually(lambda: all(rig.serving(name) == {0, 1, 2} for name in storm.live))
    if storm.direct:
        await eventually(lambda: all(replica.on_disk() == replica.loaded_from() for replica in rig.replicas))
    assert not rig.events("crashed", "barred")
    assert any(event["gap"] for event in rig.events("serving")) == settings["check_policy"]
    assert not [event for event in rig.events("warning") if "one proxy" in event["message"]]
    assert not any(replica.rollouts for replica in rig.proxy.fleet.replicas)
