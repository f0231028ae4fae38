"""With the default waits: how soon a faulty replica is set aside and is back, and how fast the proxy starts."""

import asyncio
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from lorasync.local.gateway import Fault
from lorasync.proxy import ProxyConfig
from support.commands import Command
from support.fake_replica import FakeReplica
from support.results import save
from support.rig import QUICK, Rig, eventually

DEFAULTS = {name: getattr(ProxyConfig, name) for name in QUICK}


async def seconds_until(condition):
    started = time.monotonic()
    await eventually(condition, timeout=120)
    return round(time.monotonic() - started, 2)


async def outage(how, folder):
    async with Rig(folder) as rig:
        await rig.start(**DEFAULTS)
        replica, gateway = rig.replicas[1], rig.gateways[1]
        await rig.load("v1")
        await asyncio.sleep(1.5)
        replica.stuck = how == "stuck but healthy"
        gateway.faults = [Fault("hang")] if how == "silent" else []
        if how == "killed":
            await replica.stop()
        rollouts = asyncio.create_task(rig.servers_of("v1"))
        aside = await seconds_until(lambda: rig.events("down"))
        await rollouts
        await rig.load("v2")
        await asyncio.sleep(2)
        replica.stuck, gateway.faults = False, []
        if how == "killed":
            await replica.start()
        back = await seconds_until(lambda: rig.serving("v1") == rig.serving("v2") == {0, 1})
        refusal = asyncio.create_task(rig.load("v3", rank=8))
        return {"set_aside_s": aside, "rejoin_s": back, "permanent_error_s": await seconds_until(refusal.done)}


async def start_up(folder):
    replica = await FakeReplica().start()
    with Command(folder / "log", "proxy", "--port", 0, "--replica", replica.url) as command:
        seconds = await seconds_until(lambda: "Proxy for" in command.output)
    await replica.stop()
    return seconds


async def main():
    with tempfile.TemporaryDirectory() as folder:
        results = {how: await outage(how, Path(folder, how)) for how in ("killed", "silent", "stuck but healthy")}
        results["start_up_s"] = median([await start_up(Path(folder)) for _ in range(5)])
    print(results, file=sys.stderr)
    save("failover", results)


if __name__ == "__main__":
    asyncio.run(main())
