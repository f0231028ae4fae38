import asyncio
import json
import re

import aiohttp
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from harness.gateway import Fault
from harness.replica import FakeReplica
from harness.rig import TOKEN, eventually, read_rows
from lorasync.proxy.command import allow_many_connections

SYSTEM = {"role": "system", "content": "Think it through. " * 20}
PROMPTS = {
    "tokens": ("/v1/completions", lambda n: {"prompt": [0] * 32 + [n] * 40}),
    "text": ("/v1/completions", lambda n: {"prompt": SYSTEM["content"] + f"Problem {n}"}),
    "batch": ("/v1/completions", lambda n: {"prompt": [[n] * 40, [0] * 40]}),
    "chat": ("/v1/chat/completions", lambda n: {"messages": [SYSTEM, {"role": "user", "content": f"Problem {n}"}]}),
    "generate": ("/inference/v1/generate", lambda n: {"token_ids": [0] * 32 + [n] * 40, "sampling_params": {}}),
}


@pytest.mark.parametrize("kind", PROMPTS)
async def test_a_group_stays_together_and_groups_spread(rig, kind):
    await rig.start()
    path, body = PROMPTS[kind]
    for replica in rig.replicas:
        replica.hold = True
    sent = []
    for count, problem in enumerate([n for n in range(1, 7) for _ in range(8)], 1):
        sent.append(asyncio.create_task(rig.post(path, body(problem))))
        await eventually(lambda count=count: sum(replica.open for replica in rig.replicas) == count)
    for replica in rig.replicas:
        replica.hold = False
    homes = [answer.replica for answer in await asyncio.gather(*sent)]
    # The first groups meet a cache that has the shared prefix on one replica only.
    assert all(len(set(homes[start : start + 8])) == 1 for start in range(16, 48, 8))
    assert set(homes[16:]) == {0, 1}


async def test_a_salt_or_another_version_is_another_cache(rig):
    await rig.start(records=rig.bucket)
    await rig.load("v1")
    for model, salt in [("base", "a"), ("base", "a"), ("base", "b"), ("v1", "a")]:
        await rig.rollout(model, prompt=[1] * 40, cache_salt=salt)
    await rig.stop_proxy()
    rows = read_rows(rig.bucket / "routing.jsonl")
    assert [row["decision"] for row in rows] == ["unmatched", "affinity", "unmatched", "unmatched"]


async def test_the_block_size_is_the_replicas(rig):
    await rig.start([FakeReplica(seed, block_size=128) for seed in (0, 1)])
    assert {(await rig.rollout("base", prompt=[1] * 100)).replica for _ in range(2)} == {0, 1}
    assert len({(await rig.rollout("base", prompt=[1] * 130)).replica for _ in range(4)}) == 1


async def test_body_and_query_pass_unchanged_and_the_clients_token_does_not(rig):
    replica = (await rig.start(1)).replicas[0]
    await rig.new_proxy(replicas=[replica.url])
    body = b'{ "seed": 9223372036854775807,\n"prompt":[1, 2], "top_p": 1.00, "new": {"\\u00e9": 1e400}}'
    await rig.call("POST", "/v1/completions?a=1+2&a=%2B&b", data=body, headers={"Authorization": "Bearer mine"})
    path, headers, received = replica.calls[-1]
    assert (path, received) == ("/v1/completions?a=1+2&a=%2B&b", body)
    assert headers.getall("Authorization") == [f"Bearer {TOKEN}"]


async def test_a_substitution_changes_only_the_model(rig):
    await rig.start(1)
    await rig.load("v1")
    await rig.load("v2")
    await rig.unload("v1")
    await rig.rollout("v1", prompt=[1], seed=2**63 - 1)
    (model,) = rig.replicas[0].adapters
    assert json.loads(rig.replicas[0].calls[-1][2]) == {"model": model, "prompt": [1], "seed": 2**63 - 1}


async def test_streams_stream(rig):
    await rig.start(1)
    rig.replicas[0].hold = True
    async with rig.session.post(rig.proxy.url + "/v1/completions", json={"prompt": "a", "stream": True}) as reply:
        assert await reply.content.readuntil(b"\n\n") == b"data: first\n\n"
        rig.replicas[0].hold = False
        assert await reply.read() == b"data: [DONE]\n\n"


async def test_a_broken_stream_does_not_look_whole(rig):
    await rig.start(1)
    rig.replicas[0].hold = True
    async with rig.session.post(rig.proxy.url + "/v1/completions", json={"prompt": "a", "stream": True}) as reply:
        await reply.content.readuntil(b"\n\n")
        await rig.replicas[0].stop()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_reaches_the_replica(rig, stream):
    replica = (await rig.start(1)).replicas[0]
    replica.hold = True
    rollout = asyncio.create_task(rig.rollout("base", stream=stream))
    await eventually(lambda: replica.open)
    rollout.cancel()
    await eventually(lambda: replica.aborted == 1 and not rig.proxy.fleet.replicas[0].rollouts)


@pytest.mark.parametrize("status", [200, 302, 400, 401, 403, 404, 408, 429, 500, 502, 503])
async def test_passing_trouble_is_retried_and_never_a_4xx(rig, status):
    await rig.start(1)
    rig.gateways[0].faults = [Fault("status", "/v1/completions", times=1, status=status)]
    assert (await rig.rollout("base")).json["model"] == "base"
    if status in (404, 429):
        rig.gateways[0].faults = [Fault("status", "/v1/completions", status=status)]
        assert (await rig.rollout("base")).status in (502, 503)


async def test_what_is_wrong_with_the_request_itself_is_a_4xx(rig):
    await rig.start()
    too_long = await rig.rollout("base", max_tokens=5000)
    assert too_long.status == 400 and "maximum context length" in too_long.text
    assert (await rig.rollout("misspelt")).status == 404


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/load_lora_adapter"])
async def test_malformed_bodies_are_400_and_go_nowhere(rig, path):
    replica = (await rig.start(1)).replicas[0]
    calls = len(replica.calls)
    bodies = [b"", b"{", b"[]", b"{}", b'{"prompt": "\xff"}', b'{"prompt": [1, {}]}', b'{"model": 3, "prompt": "a"}']
    bodies += [b'{"messages": [{"a": ' + b"[" * 100_000, b'{"lora_name": "", "lora_path": "/a"}']
    for body in bodies:
        answer = await rig.call("POST", path, data=body)
        assert answer.status == 400 and answer.json["error"]["message"].startswith("Invalid request body"), body[:40]
    assert len(replica.calls) == calls


async def test_an_oversized_body_is_refused_before_it_is_sent(rig):
    await rig.start(1, max_body_bytes=1000)
    reader, writer = await asyncio.open_connection("127.0.0.1", int(rig.proxy.url.rpartition(":")[2]))
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n")
    assert b" 413 " in await reader.readline()
    writer.close()

    async def chunks():
        yield b" " * 2000

    assert (await rig.call("POST", "/v1/completions", data=chunks())).status == 413


@pytest.mark.parametrize("path", ["/collective_rpc", "/sleep", "/update_weights", "/reset_prefix_cache", "/v1/"])
async def test_other_routes_are_not_forwarded(rig, path):
    await rig.start(1)
    assert (await rig.post(path, {})).status == 404
    assert path not in [call[0] for call in rig.replicas[0].calls]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Host": "LOCALHOST:9000"}, 200),  # as through a forwarded port
    ],
)
async def test_a_web_page_cannot_use_it(rig, headers, status):
    await rig.start(1)
    await rig.load("v1")
    unload = await rig.call("POST", "/v1/unload_lora_adapter", data='{"lora_name": "v1"}', headers=headers)
    assert unload.status == (await rig.call("GET", "/stats", headers=headers)).status == status
    assert bool(rig.replicas[0].adapters) == (status == 403)


async def test_a_stream_has_the_clients_name_in_each_chunk_however_long(rig):
    (replica,) = (await rig.start(1)).replicas
    await rig.load("v1")

    def chunks(model):
        return f'data: {{"model":"{model}","prompt_token_ids":{[1000] * 100_000}}}\n\n'.encode() * 2

    async def in_odd_pieces(request, body):
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        for piece in (chunks(body["model"])[:20], chunks(body["model"])[20:]):
            await stream.write(piece)
            await asyncio.sleep(0.01)
        return stream

    replica.complete = in_odd_pieces
    assert (await rig.rollout("v1", stream=True)).text.encode() == chunks("v1")


async def test_it_looks_like_one_server_and_tells_no_secret(rig):
    await rig.start()
    await rig.load("v1")
    info = await rig.call("GET", "/server_info?config_format=json")
    assert info.json["vllm_config"]["parallel_config"]["data_parallel_size"] == 1
    models = (await rig.call("GET", "/v1/models")).json["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [("base", 4096), ("v1", None)]
    assert (await rig.call("GET", "/version")).json == {"version": "0.27.1"}
    assert (await rig.call("GET", "/openapi.json")).status == 200
    assert not re.search(f"hf_from|SECRET|{TOKEN}", info.text + (await rig.call("GET", "/stats")).text)
    assert rig.proxy.url.startswith("http://127.0.0.1:")


async def test_metrics_hold_every_replicas_samples(rig):
    await rig.start(3)
    await rig.rollout("base")
    page = (await rig.call("GET", "/metrics")).text
    assert re.findall(r'^vllm:cache_config_info\{.*kv_cache_size_tokens="(\d+)"', page, re.M) == ["1000"] * 3
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    assert [s.labels["replica"] for s in samples if s.name == "vllm:kv_cache_usage_perc"] == ["0", "1", "2"]
    assert sum(s.value for s in samples if s.name.endswith(":cached_tokens_total")) == 32


async def test_records_hold_routing_load_and_sync(rig):
    await rig.start(1, records=rig.bucket)
    rig.gateways[0].faults = [Fault("status", "/v1/load", times=2)]
    await rig.load("v1")
    await rig.rollout("v1")
    await eventually(lambda: read_rows(rig.bucket / "replicas.jsonl") and read_rows(rig.bucket / "routing.jsonl"))
    (rollout,) = read_rows(rig.bucket / "routing.jsonl")
    assert (rollout["model"], rollout["prompt_tokens"], rollout["cached_tokens"]) == ("v1", 40, 32)
    assert {"running": 0, "waiting": 0, "kv_usage": 0.25}.items() <= read_rows(rig.bucket / "replicas.jsonl")[0].items()
    assert [row["tries"] for row in read_rows(rig.bucket / "sync.jsonl") if row["event"] == "loaded"] == [3]


async def test_control_calls_get_through_with_2000_rollouts_open(rig):
    allow_many_connections()
    await rig.start()
    await rig.new_proxy(replicas=[replica.url for replica in rig.replicas], silent_s=60, stall_s=60)
    await rig.load("v1")
    for replica in rig.replicas:
        replica.hold = True
    rollouts = [asyncio.create_task(rig.rollout("v1")) for _ in range(2000)]
    await eventually(lambda: sum(replica.open for replica in rig.replicas) == 2000, timeout=60)
    for answer in [await rig.post("/pause?mode=keep"), await rig.load("v2"), await rig.call("GET", "/health")]:
        assert answer.status == 200
    assert rig.serving("v2") == {0, 1} and not any(rollout.done() for rollout in rollouts)
    for replica in rig.replicas:
        replica.hold = False
    assert {answer.status for answer in await asyncio.gather(*rollouts)} == {200}


RELEASED_ROUTES = [
    *((path, body(1)) for path, body in PROMPTS.values()),
    ("/pause?mode=keep", {}),
    ("/resume", {}),
    ("/v1/unload_lora_adapter", {"lora_name": "v1"}),
    *((path, None) for path in ("/health", "/is_paused", "/server_info", "/v1/models", "/version")),
    *((path, None) for path in ("/openapi.json", "/metrics", "/stats")),
]


async def test_every_route_of_the_first_release_is_served(rig):
    await rig.start(1)
    assert (await rig.load("v1")).status == 200
    for path, body in RELEASED_ROUTES:
        answer = await rig.call("GET" if body is None else "POST", path, json=body)
        assert answer.status == 200, path
    assert {"url", "up", "why_down", "open", "versions", "counts"} <= answer.json["replicas"][0].keys()
