"""Replicas for benchmarks, all in one process: a real block cache and a sleep in place of a model.

Beside each replica's cache stands one shared by all, which tells what a single big replica would have found.
"""

import asyncio
import random
import sys
import zlib

import msgspec
import uvloop
from aiohttp import web

from lorasync.proxy import block_hashes
from lorasync.proxy.command import allow_many_connections

from .fake_replica import FakeReplica

SECONDS_PER_TOKEN = 0.0003
VERSIONS = 32


def words_as_tokens(messages):
    words = [word for message in messages for word in ("<s>", message["role"], *message["content"].split(), "</s>")]
    return [zlib.crc32(word.encode()) for word in [*words, "<s>", "assistant"]]


def vllm_sized_reply(prompt_tokens, tokens):
    rng = random.Random(0)
    ids, logprobs = [rng.randrange(150_000) for _ in range(tokens)], [-rng.random() for _ in range(tokens)]
    detail = {"text_offset": list(range(0, 4 * tokens, 4)), "token_logprobs": logprobs, "tokens": [" abc"] * tokens}
    detail["top_logprobs"] = [{" abc": value} for value in logprobs]
    choice = {
        "text": " abc" * tokens,
        "token_ids": ids,
        "logprobs": detail,
        "prompt_token_ids": [12345] * prompt_tokens,
    }
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": 0}}
    return msgspec.json.encode({"choices": [choice], "usage": usage})


class Simulated(FakeReplica):
    def __init__(self, seed, fleet):
        super().__init__(seed)
        self.fleet, self.blocks, self.replies = fleet, set(), {}

    async def _handle(self, request):
        if not request.path.endswith("completions"):
            return await super()._handle(request)
        body = msgspec.json.decode(await request.read())
        self.tokens += 1
        if body.get("user") == "instant" or body["max_tokens"] == 1:
            size = (len(body["prompt"]) // 100 * 100 + 35, body["max_tokens"])
            if size not in self.replies:
                self.replies[size] = vllm_sized_reply(*size)
            named = b'{"model":"%b",' % body["model"].encode() + self.replies[size][1:]
            return web.Response(body=named, content_type="application/json")

        chat = "messages" in body
        prompt = words_as_tokens(body["messages"]) if chat else body["prompt"]
        hashes, caches = block_hashes(prompt[:-1], 16, body["model"]), (self.blocks, self.fleet["blocks"])
        cached, ideal = (16 * sum(digest in cache for digest in hashes) for cache in caches)
        load = [replica.open for replica in self.fleet["replicas"]]
        for cache in caches:
            cache.update(hashes)
        self.open += 1
        await asyncio.sleep(body["max_tokens"] * SECONDS_PER_TOKEN)
        self.open -= 1
        output = [random.randrange(150_000) for _ in range(body["max_tokens"] if body.get("user") == "turns" else 0)]
        for cache in caches if output else ():
            cache.update(block_hashes(prompt + output, 16, body["model"]))
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": {"cached_tokens": cached}}
        return web.json_response({"usage": usage, "ideal": ideal, "load": load, "output": output})


async def main(ports):
    fleet = {"blocks": set()}
    fleet["replicas"] = [Simulated(seed, fleet) for seed in range(len(ports))]
    for replica, port in zip(fleet["replicas"], ports, strict=True):
        replica.port = port
        await replica.start()
        # vllm-router cannot broadcast a load, so the versions are there from the start.
        replica.adapters = {f"v{version}": ("", 0) for version in range(VERSIONS)}
    await asyncio.Event().wait()


if __name__ == "__main__":
    allow_many_connections()
    uvloop.run(main(list(map(int, sys.argv[1:]))))
