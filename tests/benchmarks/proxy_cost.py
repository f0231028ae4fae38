"""The proxy's CPU time a request beside vllm-router's, and its memory at ten times the published run's traffic."""

import argparse
import asyncio
import random
from pathlib import Path
from statistics import median
from subprocess import check_output

import aiohttp
import msgspec
import uvloop

from support.results import save
from support.routers import routed

PUBLISHED_ROLLOUTS = 64_728


def bodies(count, prompt_tokens, seed, full_reply_every=1):
    rng = random.Random(seed)
    for group in range(count // 8):
        prompt = list(range(23)) + rng.choices(range(150_000), k=prompt_tokens - 23)
        body = {"model": f"v{group // 64 % 32}", "prompt": prompt, "user": "instant", "logprobs": 0}
        yield from [msgspec.json.encode(body | {"max_tokens": 16 if group % full_reply_every else 1200})] * 8


async def drive(url, work, in_flight, process):
    """Returns the process's largest resident size, in MB."""
    sizes = []

    async def slot(session):
        for body in work:
            async with session.post(url + "/v1/completions", data=body, raise_for_status=True) as response:
                await response.read()

    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        slots = asyncio.gather(*(slot(session) for _ in range(in_flight)))
        while not slots.done():
            await asyncio.wait([slots], timeout=0.2)
            sizes.append(process.memory_info().rss)
        await slots
    return round(max(sizes) / 1e6)


def cpu():
    results = {}
    for prompt_tokens in (135, 4000):
        row = results[f"{prompt_tokens}-token prompts"] = {}
        for router in ("prefix", "round_robin", "vllm-router"):
            with routed(router, 2) as (url, process):
                rounds = []
                for seed in range(4):
                    work, before = iter(list(bodies(3000, prompt_tokens, seed))), sum(process.cpu_times()[:2])
                    size = uvloop.run(drive(url, work, 128, process))
                    rounds.append((sum(process.cpu_times()[:2]) - before) / 3000)
            row[router] = {"cpu_us": round(median(rounds[1:]) * 1e6), "memory_mb": size}  # the first warms up
            print(prompt_tokens, router, row[router], flush=True)
    save("proxy-cpu", results)


def versus(other_python, rounds=40, count=320):
    """Against another checkout's proxy. Short rounds take turns, so that a busy machine slows both alike."""
    results = {"command": "python tests/benchmarks/proxy_cost.py versus OTHER/.venv/bin/python"}
    checkout = Path(other_python).parents[2]
    results["other_commit"] = check_output(["git", "-C", checkout, "rev-parse", "--short", "HEAD"], text=True).strip()
    for prompt_tokens in (135, 4000):
        with routed("prefix", 2) as ours, routed("prefix", 2, other_python) as theirs:
            spent = {ours: [], theirs: []}
            for seed in range(rounds + 1):
                for url, process in list(spent)[:: 1 if seed % 2 else -1]:
                    work, before = iter(list(bodies(count, prompt_tokens, seed))), sum(process.cpu_times()[:2])
                    uvloop.run(drive(url, work, 128, process))
                    spent[url, process].append(sum(process.cpu_times()[:2]) - before)
        here, there = (sum(seconds[1:]) / rounds / count * 1e6 for seconds in spent.values())  # the first warms up
        print(f"{prompt_tokens}-token prompts: {here:.0f} µs here, {there:.0f} µs there, {here / there:.3f} times")
        results[f"{prompt_tokens}-token prompts"] = {"cpu_us": round(here), "other_cpu_us": round(there)}
    save("proxy-versus", results)


def memory():
    with routed("prefix", 2) as (url, process):
        count = 10 * PUBLISHED_ROLLOUTS
        peak = uvloop.run(drive(url, bodies(count, 135, 0, full_reply_every=10), 384, process))
    print(peak, "MB")
    save("proxy-memory", {"requests": count, "in_flight": 384, "peak_mb": peak})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cpu", "memory", "versus"])
    parser.add_argument("python", nargs="*", help="for versus: the other checkout's")
    args = parser.parse_args()
    {"cpu": cpu, "memory": memory, "versus": versus}[args.what](*args.python)
