"""The real proxy before two fake replicas: load an adapter, kill a replica, and bring it back empty."""

import asyncio
import itertools
import logging
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp

from harness.files import write_adapter
from harness.replica import FakeReplica
from lorasync.proxy import Proxy, ProxyConfig

PROMPTS = ([number] * 40 for number in itertools.count())  # all new: a repeated one would follow its cache


async def sample(http):
    answers = Counter()
    for prompt in itertools.islice(PROMPTS, 8):
        async with http.post("/v1/completions", json={"model": "v1", "prompt": prompt}) as reply:
            answers["replica " + reply.headers["X-Lorasync-Replica"]] += 1
    print("  8 rollouts:", ", ".join(f"{count} from {who}" for who, count in sorted(answers.items())))


async def main(folder):
    replicas = [await FakeReplica(seed).start() for seed in (0, 1)]
    async with (
        Proxy(ProxyConfig([replica.url for replica in replicas])) as proxy,
        aiohttp.ClientSession(proxy.url, raise_for_status=True) as http,
    ):
        await http.get("/health")
        print("One load reaches both replicas.")
        await http.post("/v1/load_lora_adapter", json={"lora_name": "v1", "lora_path": write_adapter(folder / "v1")})
        await sample(http)

        print("Replica 1 is killed.")
        await replicas[1].stop()
        await sample(http)
        await proxy.fleet.until(lambda: len(proxy.fleet.up) == 1, timeout=30)

        print("It comes back with no adapter, and is refilled.")
        await replicas[1].start()
        await proxy.fleet.until(lambda: len(proxy.broadcast.live["v1"].servers()) == 2, timeout=30)
        await sample(http)
    for replica in replicas:
        await replica.stop()


if __name__ == "__main__":
    logging.basicConfig(format="  the proxy warns: %(message)s")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
