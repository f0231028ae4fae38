"""With the default waits and under load: how soon a dead replica is relieved, and what passing trouble costs.

The proxy is a process of its own. The replicas have no model, so the cases run side by side.
"""

import asyncio
import contextlib
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from lorakit.launch.processes import free_ports
from lorakit.local.gateway import Fault
from support.commands import Command
from support.fake_replica import FakeReplica
from support.results import save
from support.rig import Rig, eventually

IN_FLIGHT, TRIALS = 32, 3
PORTS = free_ports()


class Trial:
    """Two replicas, with half of the rollouts open throughout and the rest short and one after another."""

    def __init__(self, rig, process):
        self.rig, self.process = rig, process
        self.replica, self.gateway = rig.replicas[1], rig.gateways[1]
        self.failed = 0

    async def generate(self, max_tokens):
        while True:
            self.failed += (await self.rig.rollout("v1", max_tokens=max_tokens)).status != 200
            await asyncio.sleep(1)

    async def seconds_until(self, condition):
        """`condition` is asked of replica 1's entry in /stats."""
        started = time.monotonic()
        async with asyncio.timeout(120):
            while not condition((await self.stats())[1]):
                await asyncio.sleep(0.1)
        return time.monotonic() - started

    async def stats(self):
        return (await self.rig.call("GET", "/stats")).json["replicas"]

    async def outage(self, how):
        self.replica.stuck = how != "killed"
        self.gateway.faults = [Fault("hang")] if how == "silent" else []
        if how == "killed":
            await self.replica.stop()
        aside, relieved = await asyncio.gather(
            self.seconds_until(lambda replica: replica["standing"] != "up"),
            self.seconds_until(lambda replica: replica["open"] == 0),
        )
        await self.seconds_until(lambda replica: not replica["up"])
        await self.rig.load("v2")
        self.replica.stuck, self.gateway.faults = False, []
        if how == "killed":
            await self.replica.start()
        back = await self.seconds_until(lambda replica: replica["versions"] == {"v1": "serving", "v2": "serving"})
        started = time.monotonic()
        assert (await self.rig.load("v3", rank=8)).status == 400
        refused = time.monotonic() - started
        return {"no_new_rollouts_s": aside, "relieved_s": relieved, "rejoin_s": back, "permanent_error_s": refused}

    async def around_a_sync(self, how):
        """Replica 1 fails just before TRL's pause, or once it has the load."""

        def fail():
            self.replica.stuck = True
            self.gateway.faults = [Fault("hang")] if how.startswith("silent") else []

        async def sync():
            await self.rig.post("/pause?mode=keep")
            assert (await self.rig.load("v2")).status == 200
            await self.rig.post("/resume")

        self.replica.read_s = 3600
        syncing = asyncio.create_task(sync())
        if "during a load" in how:
            await eventually(lambda: self.replica.reading)
        fail()
        relieved = await self.seconds_until(lambda replica: replica["open"] == 0)
        await syncing
        return {"relieved_s": relieved}

    async def passing(self, how):
        if how == "12 s adapter read":
            for replica in self.rig.replicas:
                replica.read_s = 12
            assert (await self.rig.load("v2")).status == 200
        elif how == "9 s of gateway 503":
            self.gateway.faults = [Fault("status")]
            await asyncio.sleep(9)
            self.gateway.faults = []
        else:
            self.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(5)
            self.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(6)
        return {}


@contextlib.asynccontextmanager
async def under_load(folder, seed, sync):
    async with Rig(folder) as rig:
        await rig.start()
        await rig.stop_proxy()
        port = next(PORTS)
        flags = ["--port", port, "--token-env", "TEST_GATEWAY_TOKEN", *(f"--replica={g.url}" for g in rig.gateways)]
        flags.append(f"--sync={sync}")
        folder.mkdir()
        with Command(folder / "log", "proxy", *flags) as command:
            await eventually(lambda: "Proxy for" in command.output)
            rig.proxy = SimpleNamespace(url=f"http://127.0.0.1:{port}")
            trial, work = Trial(rig, command.process), []
            try:
                await rig.load("v1")
                for replica in rig.replicas:
                    replica.hold = True
                work = [asyncio.create_task(trial.generate(tokens)) for tokens in [1, 1000] * (IN_FLIGHT // 2)]
                await asyncio.sleep(3 + random.Random(seed).random())  # at any moment between two polls
                assert trial.replica.open >= IN_FLIGHT // 4
                yield trial
            finally:
                for task in work:
                    task.cancel()
                rig.proxy = None


async def measure(method, how, folder):
    """The worst of each figure."""
    rows, sync = [], "pause" if how.endswith("paused") else "overlap"
    for seed in range(TRIALS):
        async with under_load(folder / f"{how}-{seed}", f"{how}-{seed}", sync) as trial:
            row = await method(trial, how)
            abandoned = sum(replica["counts"].get("abandoned", 0) for replica in await trial.stats())
            rows.append(row | {"abandoned": abandoned, "failed": trial.failed})
    return how, {key: round(max(row[key] for row in rows), 2) for key in rows[0]}


async def start_up(folder):
    replica = await FakeReplica().start()
    with Command(folder / "log", "proxy", "--port", 0, "--replica", replica.url) as command:
        await eventually(lambda: "Proxy for" in command.output)
        seconds = round(sum(command.process.cpu_times()[:2]), 2)
    await replica.stop()
    return seconds


async def main():
    cases = [(Trial.outage, how) for how in ("killed", "silent", "stuck but healthy")]
    cases += [(Trial.passing, how) for how in ("12 s adapter read", "9 s of gateway 503", "proxy stopped for 5 s")]
    moments = ("silent before a sync", "silent during a load", "stuck before a sync")
    around_a_sync = [(Trial.around_a_sync, how + mode) for how in moments for mode in ("", ", paused")]
    with tempfile.TemporaryDirectory() as folder:
        results = {}
        for group in (cases, around_a_sync):  # twelve proxies at once would slow each other
            results |= dict(await asyncio.gather(*(measure(*case, Path(folder)) for case in group)))
        results["start_up_cpu_s"] = median([await start_up(Path(folder)) for _ in range(5)])
    print(results, file=sys.stderr)
    save("failover", {"in_flight": IN_FLIGHT, "worst_of": TRIALS} | results)


if __name__ == "__main__":
    asyncio.run(main())
