"""Direct delivery: how long it blocks the trainer beside a late bucket, and what a fleet costs the proxy."""

import argparse
import asyncio
import contextlib
import os
import re
import secrets
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp
import uvloop
from aiohttp import web

from lorakit.launch import load_recipe, run
from lorakit.launch.processes import free_ports
from lorakit.local.gateway import Gateway
from lorakit.runfolder import METRICS, read_rows
from lorasync.sync.receiver import FOLDER_ENV, SECRET_ENV
from support.commands import Command
from support.fake_replica import FakeReplica, write_adapter
from support.results import save
from support.rig import TOKEN, eventually

STEPS, LAG_S = 20, 2.5
ROUND_TRIP_S = 0.05
LOADS = 3


def blocked_by(transport, sync):
    with tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe(steps=STEPS, bucket_lag_s=LAG_S, transport=transport, sync=sync)
        rows = read_rows(run(recipe, folder, say=lambda _: None) / METRICS)
    syncs = [row["perf/weight_sync_s"] for row in rows[1:] if row.get("perf/weight_sync_s")]  # the first is start-up
    figures = {"syncs": len(syncs), "blocked_s": sum(syncs), "steps_s": rows[-1]["time"] - rows[0]["time"]}
    print(transport, sync, figures, flush=True)
    return {key: round(value, 3) for key, value in figures.items()}


def blocked():
    runs = {sync: {way: blocked_by(way, sync) for way in ("bucket", "direct")} for sync in ("pause", "overlap")}
    save("transport-blocked", {"steps": STEPS, "bucket_lag_s": LAG_S, **runs})


class FarGateway(Gateway):
    async def _handle(self, request):
        await asyncio.sleep(ROUND_TRIP_S)
        return await super()._handle(request)


class Unread(FakeReplica):
    """Reading the files is vLLM's cost, and the same for either transport."""

    def _load(self, name, folder):
        self.adapters[name] = str(folder), 1.0
        return web.Response(text="Success")


def peak_mb(process):
    """Linux only."""
    return round(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6)


async def deliver(adapter, count, log):
    async with contextlib.AsyncExitStack() as stack:
        port, replicas, urls = next(free_ports()), [Unread(seed, receives=True) for seed in range(count)], []
        for replica in replicas:
            stack.push_async_callback((await replica.start()).stop)
            urls.append((await stack.enter_async_context(FarGateway(replica.url, TOKEN))).url)
        arguments = ["--port", port, "--transport=direct", "--token-env=TOKEN", "--grace-s=300", "--no-policy-check"]
        arguments += [f"--replica={url}" for url in urls]
        proxy = stack.enter_context(Command(log, "proxy", *arguments, env={"TOKEN": TOKEN}))
        await eventually(lambda: "Proxy for" in proxy.output)
        http = await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True))
        await http.get("/health")
        idle_mb, seconds, cpu_s = peak_mb(proxy.process), [], []
        for name in map("v{}".format, range(LOADS)):
            started, cpu_before = time.monotonic(), sum(proxy.process.cpu_times()[:2])
            await http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": adapter})
            seconds.append(time.monotonic() - started)
            cpu_s.append(sum(proxy.process.cpu_times()[:2]) - cpu_before)
            assert all(name in replica.held for replica in replicas)
            await http.post("/v1/unload_lora_adapter", json={"lora_name": name})
            await eventually(lambda: not any(replica.on_disk() for replica in replicas))
        times = {"load_s": round(median(seconds), 2), "proxy_cpu_s": round(median(cpu_s), 2)}
        return times | {"idle_mb": idle_mb, "peak_mb": peak_mb(proxy.process)}


def fleet():
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({SECRET_ENV: secrets.token_hex(), FOLDER_ENV: folder})
        for megabytes in (4.6, 300):
            adapter = write_adapter(Path(folder, "adapter"), size=round(megabytes * 1e6))
            row = {count: uvloop.run(deliver(adapter, count, Path(folder, "log"))) for count in (1, 8)}
            print(megabytes, row, flush=True)
            results[f"{megabytes} MB"] = row
    save("transport-fleet", {"round_trip_s": ROUND_TRIP_S, **results})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["blocked", "fleet"])
    {"blocked": blocked, "fleet": fleet}[parser.parse_args().what]()
