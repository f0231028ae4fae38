"""Cached prompt tokens as a share of one big replica's, and load balance, for each router on the same traffic.

Name some routers, such as `prefix`, to measure only those and keep the others' stored figures.
"""

import asyncio
import json
import random
import sys
from statistics import mean

import aiohttp
import uvloop

from support import ROOT
from support.results import save
from support.routers import ROUTERS, routed

GROUP, REQUESTS, REQUESTS_PER_VERSION = 8, 4096, 512  # 128 samples a step, and a sync every 4 steps
SCENARIOS = {
    "recipe, 2 replicas": {"replicas": 2, "in_flight": 128},
    "recipe, 8 replicas": {"replicas": 8, "in_flight": 256},
    "2,000-token system prompt": {"replicas": 2, "in_flight": 128, "template": 2000},
    "chat": {"replicas": 2, "in_flight": 128, "chat": True},
    "four turns": {"replicas": 2, "in_flight": 128, "turns": 4},
}


def rollouts(template, turns):
    """Each rollout's prompt and the lengths of its replies. Prompts average 135 tokens and replies about 1,100."""
    rng = random.Random(0)
    shared = [rng.randrange(150_000) for _ in range(template)]
    for _ in range(REQUESTS // GROUP // turns):
        prompt = shared + [rng.randrange(150_000) for _ in range(int(rng.lognormvariate(4.45, 0.7)) + 2)]
        typical = rng.lognormvariate(6.8, 0.5) / turns
        for _ in range(GROUP):
            yield prompt, [min(3000, 2 + int(typical * rng.lognormvariate(0, 0.5))) for _ in range(turns)]


async def drive(url, in_flight, template=23, chat=False, turns=1):
    work, replies, sent = rollouts(template, turns), [], 0

    async def slot(session):
        nonlocal sent
        for prompt, lengths in work:
            for length in lengths:
                path, body = "/v1/completions", {"prompt": prompt, "user": "turns" if turns > 1 else ""}
                if chat:  # three-letter words: about four characters a token, as in English
                    words = [f"{token % 4096:03x}" for token in prompt]
                    parts = {"system": words[: template - 5], "user": words[template:]}
                    messages = [{"role": role, "content": " ".join(part)} for role, part in parts.items()]
                    path, body = "/v1/chat/completions", {"messages": messages}
                body |= {"model": f"v{sent // REQUESTS_PER_VERSION}", "max_tokens": length}
                sent += 1
                async with session.post(url + path, json=body, raise_for_status=True) as response:
                    replies.append(reply := await response.json())
                prompt = prompt + reply["output"] + [1] * 20  # a tool's result

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(slot(session) for _ in range(in_flight)))
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    loads = [reply["load"] for reply in replies[in_flight:-in_flight]]  # as each request arrived, in the steady state
    return {
        "cached_share": round(cached / sum(reply["ideal"] for reply in replies), 4),
        "busiest_over_mean": round(mean(map(max, loads)) / mean(map(mean, loads)), 3),
    }


if __name__ == "__main__":
    stored, results = json.loads((ROOT / "data/runs/routing.json").read_text()), {}
    for name, scenario in SCENARIOS.items():
        results[name] = stored.get(name, {}) | {"setup": dict(scenario)}
        replicas = scenario.pop("replicas")
        for router in sys.argv[1:] or ROUTERS:
            with routed(router, replicas) as (url, _):
                results[name][router] = uvloop.run(drive(url, **scenario))
            print(name, router, results[name][router], flush=True)
    save("routing", results)
