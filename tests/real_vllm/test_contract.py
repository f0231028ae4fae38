"""What TRL and the proxy rely on, asked of the embedded engine and of real vLLM alike.

The fake replica of the proxy's tests is asked too, wherever no model is needed.
"""

import asyncio
import io
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import aiohttp
import pytest
from safetensors.torch import load_file, save_file

from lorakit.launch import load_recipe, replicas
from lorasync.proxy import Proxy, ProxyConfig, metrics
from lorasync.sync import LoadError, Sync
from lorasync.sync.install import DAMAGED, PERMANENT
from lorasync.sync.policy_check import NOISE_FLOAT32
from lorasync.sync.receiver import ROUTE, SECRET_ENV, SECRET_HEADER
from support.adapters import logprobs_of, random_adapter, toy_prompts
from support.fake_replica import FakeReplica, on_a_thread
from support.rig import Answer, eventually

NAMES = (f"adapter-{number}" for number in itertools.count())
(PROMPT,) = toy_prompts(1)
LONG = {"max_tokens": 170, "ignore_eos": True}
ENGINES = ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)]
fake_too = pytest.mark.parametrize("server", [*ENGINES, "fake"], indirect=True, scope="module")


class Server:
    def __init__(self, url, tolerance):
        self.url, self.tolerance = url, tolerance
        self.has_model = tolerance is not None

    async def call(self, method, path, body=None):
        async with aiohttp.request(method, self.url + path, json=body) as reply:
            return Answer(reply.status, await reply.text(), reply.headers)

    async def post(self, path, body=None):
        return await self.call("POST", path, body)

    async def load(self, folder, name=None):
        name = name or next(NAMES)
        return name, await self.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def complete(self, model="toy", **fields):
        body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "logprobs": 0, "return_token_ids": True}
        return await self.post("/v1/completions", body | fields)

    async def cached(self, model, **fields):
        return (await self.complete(model, **fields)).json["usage"]["prompt_tokens_details"]["cached_tokens"]

    async def until_running(self, count):
        async with asyncio.timeout(60):
            while metrics.watched((await self.call("GET", "/metrics")).text)["running"] != count:
                await asyncio.sleep(0.005)

    def agrees(self, answer, policy, temperature=1.0):
        choice = answer.json["choices"][0]
        expected = logprobs_of(policy, PROMPT, choice["token_ids"], temperature)
        return choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=self.tolerance)


@pytest.fixture(scope="module", params=ENGINES)
def server(request, tmp_path_factory):
    if request.param == "fake":
        with on_a_thread(FakeReplica(model="toy", max_model_len=256)) as fake:
            yield Server(fake.url, tolerance=None)
        return
    if request.param == "vllm":
        yield Server(request.getfixturevalue("vllm_fleet").urls[0], tolerance=0.03)  # it holds adapters in bfloat16
        return
    recipe = load_recipe(replicas=1, transport="direct")  # the receiver must disturb nothing
    with replicas(recipe, tmp_path_factory.mktemp("bucket")) as started:
        yield Server(started.urls[0], tolerance=1e-4)


@fake_too
async def test_it_describes_itself(server):
    config = (await server.call("GET", "/server_info?config_format=json")).json["vllm_config"]
    assert (config["lora_config"]["max_loras"], config["lora_config"]["max_lora_rank"]) == (6, 1)
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert {"dtype": "torch.float32", "logprobs_mode": "processed_logprobs"}.items() <= config["model_config"].items()
    assert config["cache_config"]["block_size"] in (16, 32)
    assert (await server.call("GET", "/version")).json["version"] >= "0.27.1"
    assert (await server.post("/no_such_route")).json == {"detail": "Not Found"}
    assert (await server.call("DELETE", "/no/such/route")).json == {"detail": "Not Found"}
    page = (await server.call("GET", "/metrics")).text
    assert set(metrics.watched(page)) == set(metrics.WATCHED.values())
    assert re.search(r'^vllm:cache_config_info\{.*kv_cache_size_tokens="\d+"', page, re.M)


@fake_too
async def test_an_adapters_life(server, tmp_path):
    policy = random_adapter(tmp_path, 1)
    name, loaded = await server.load(tmp_path)
    assert loaded.status == 200 and loaded.text.startswith("Success")
    cards = (await server.call("GET", "/v1/models")).json["data"]
    assert (cards[0]["id"], cards[0]["max_model_len"]) == ("toy", 256)
    assert {"id": name, "root": str(tmp_path), "parent": "toy", "max_model_len": None}.items() <= cards[-1].items()
    if server.has_model:
        assert server.agrees(await server.complete(name, max_tokens=30, seed=1), policy)
        assert server.agrees(await server.complete(name, temperature=1.5, seed=2), policy, 1.5)

    _, again = await server.load(tmp_path, name)
    assert again.status == 400 and "already been loaded" in again.json["error"]["message"]
    assert (await server.post("/v1/unload_lora_adapter", {"lora_name": name})).status == 200
    gone = await server.post("/v1/unload_lora_adapter", {"lora_name": name})
    assert gone.status == 404 and "cannot be found" in gone.json["error"]["message"]
    unknown = await server.complete(name)
    assert (unknown.status, unknown.json["error"]["param"]) == (404, "model") and "does not exist" in unknown.text


def rename_tensors(folder, old, new):
    path = folder / "adapter_model.safetensors"
    save_file({key.replace(old, new): tensor.clone() for key, tensor in load_file(path).items()}, path)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@fake_too
@pytest.mark.parametrize(
    ("damage", "status", "fragment"),
    [
        (shutil.rmtree, 404, "No adapter found"),
        (lambda f: (f / "adapter_config.json").unlink(), 404, "No adapter found"),
        (lambda f: (f / "adapter_model.safetensors").unlink(), 500, "doesn't contain tensors"),
        (lambda f: cut(f / "adapter_model.safetensors", -100), 500, "incomplete metadata"),
        (lambda f: cut(f / "adapter_model.safetensors", 0), 500, "header too small"),
        (lambda f: cut(f / "adapter_config.json", 0), 500, "Expecting value"),
        (lambda f: random_adapter(f, 1, rank=4), 500, "greater than max_lora_rank"),
    ],
)
async def test_load_errors(server, tmp_path, damage, status, fragment):
    random_adapter(tmp_path / "a", 1)
    damage(tmp_path / "a")
    _, answer = await server.load(tmp_path / "a")
    assert answer.status == status and fragment in answer.json["error"]["message"]
    assert any(text in answer.text for text in PERMANENT) == (fragment in PERMANENT)
    was_cut = fragment in ("incomplete metadata", "header too small", "Expecting value")
    assert any(text in answer.text for text in DAMAGED) == was_cut
    assert (await server.complete()).status == 200


def edit_config(folder, without=None, **changes):
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if key != without}))


def as_if_for_another_model(folder):
    path = folder / "adapter_model.safetensors"
    save_file(
        {key: tensor.repeat(1, 2) if "lora_A" in key else tensor for key, tensor in load_file(path).items()}, path
    )


LASTING_DAMAGE = {
    "greater than max_lora_rank": lambda f: edit_config(f, r=4),
    "target modules in": lambda f: rename_tensors(f, "q_proj", "query"),
    "must match the size": as_if_for_another_model,
    "support DoRA": lambda f: edit_config(f, use_dora=True),
    "modules_to_save": lambda f: edit_config(f, modules_to_save=["lm_head"]),
    "bias is not supported": lambda f: edit_config(f, bias="all"),
    "Missing required configuration": lambda f: edit_config(f, without="lora_alpha"),
}


@pytest.mark.parametrize("text", PERMANENT)
async def test_each_error_that_the_sync_takes_as_permanent_is_worded_so(server, tmp_path, text):
    random_adapter(tmp_path, 1)
    LASTING_DAMAGE[text](tmp_path)
    _, answer = await server.load(tmp_path)
    assert answer.status == 500 and text in answer.json["error"]["message"]
    assert (await server.complete()).status == 200


async def test_a_wrong_prefix_loads_and_is_exactly_the_base_model(server, tmp_path):
    random_adapter(tmp_path, 1)
    rename_tensors(tmp_path, ".layers.", ".blocks.")
    name, answer = await server.load(tmp_path)
    assert answer.status == 200
    scores = [
        (await server.complete(m, prompt_logprobs=0)).json["choices"][0]["prompt_logprobs"] for m in (name, "toy")
    ]
    assert scores[0] == scores[1] and scores[0][0] is None
    assert [list(position) for position in scores[0][1:]] == [[str(token)] for token in PROMPT[1:]]


async def test_the_cache_is_kept_by_name_and_salt(server, tmp_path):
    random_adapter(tmp_path, 1)
    (first, _), (second, _) = await server.load(tmp_path), await server.load(tmp_path)
    assert [await server.cached(name) for name in (first, first, second)] == [0, 64, 0]
    assert await server.cached(first, cache_salt="other") == 0
    assert await server.cached(first, prompt=PROMPT[:64]) < 64  # the last token is always computed
    await server.post("/v1/unload_lora_adapter", {"lora_name": first})
    random_adapter(tmp_path, 2)  # the same path, as on a resume: newer versions add it to the cache's key
    await server.load(tmp_path, first)
    assert await server.cached(first) == 64  # other weights, the old cache
    assert (await server.post("/reset_prefix_cache")).json == {"success": True}
    assert await server.cached(first) == 0


@fake_too
@pytest.mark.parametrize(("query", "cached"), [("mode=keep", 0), ("mode=keep&clear_cache=false", 64)])
async def test_a_pause_holds_requests_and_allows_loads(server, tmp_path, query, cached):
    random_adapter(tmp_path, 1)
    await server.complete()
    assert (await server.post(f"/pause?{query}")).json == {"status": "paused"}
    held = asyncio.create_task(server.cached("toy"))
    assert (await server.load(tmp_path))[1].status == (await server.call("GET", "/health")).status == 200
    assert (await server.call("GET", "/is_paused")).json == {"is_paused": True}
    assert not (await asyncio.wait([held], timeout=0.3))[0]
    assert (await server.post("/resume")).json == {"status": "resumed"}
    assert await held == cached or not server.has_model


@fake_too
async def test_a_bare_pause_aborts(server):
    running = asyncio.create_task(server.complete(**LONG))
    await server.until_running(1)
    await server.post("/pause")
    assert (await running).json["choices"][0]["finish_reason"] == "abort"
    await server.post("/resume")


@fake_too
async def test_a_reset_is_refused_while_requests_run_unless_forced(server):
    await server.complete()
    running = asyncio.create_task(server.complete(**LONG))
    await server.until_running(1)
    await server.post("/pause?mode=keep&clear_cache=false")
    assert (await server.post("/reset_prefix_cache")).json == {"success": False}
    assert (await server.post("/reset_prefix_cache?reset_running_requests=true")).json == {"success": True}
    await server.post("/resume")
    assert len((await running).json["choices"][0]["token_ids"]) == 170


@fake_too
async def test_a_disconnect_frees_the_requests_blocks(server):
    running = asyncio.create_task(server.complete(**LONG))
    await server.until_running(1)
    await server.post("/pause?mode=keep&clear_cache=false")  # so it cannot simply finish
    running.cancel()
    async with asyncio.timeout(60):
        while not (await server.post("/reset_prefix_cache")).json["success"]:
            await asyncio.sleep(0.02)
    await server.post("/resume")
    assert running.cancelled()


async def test_what_trl_1_20_sends(server):
    fields = {"seed": 2**63 - 1, "logprobs": 8, "return_tokens_as_token_ids": True, "cache_salt": "v1", "top_k": 0}
    first, second = [(await server.complete(max_tokens=48, temperature=2, **fields)).json["choices"][0] for _ in "12"]
    assert first["token_ids"] == second["token_ids"]
    for token, top in zip(first["token_ids"], first["logprobs"]["top_logprobs"], strict=True):
        assert f"token_id:{token}" in top and len(top) in (8, 9)
    greedy = (await server.complete(temperature=0, max_tokens=60)).json["choices"][0]
    assert (greedy["finish_reason"], greedy["token_ids"][-1]) == ("stop", 258)
    stopped = await server.complete(temperature=0, stop_token_ids=greedy["token_ids"][1:2])
    assert stopped.json["choices"][0]["token_ids"] == greedy["token_ids"][:2]


async def test_chat_and_streams(server):
    body = {"model": "toy", "messages": [{"role": "user", "content": "What is 123+456?"}], "temperature": 0}
    whole = (await server.post("/v1/chat/completions", body | {"max_tokens": 48})).json["choices"][0]["message"]
    assert whole["content"] == r"3+6=9, 2+5=7, 1+4=5, \boxed{579}"
    *events, last = (await server.post("/v1/chat/completions", body | {"max_tokens": 48, "stream": True})).text.split(
        "data: "
    )[1:]
    assert "".join(json.loads(e)["choices"][0]["delta"].get("content") or "" for e in events) == whole["content"]
    assert last.strip() == "[DONE]"


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 200}, {"prompt": [1] * 300}, {"prompt": []}, {"prompt": [10**6]}, {"temperature": 3}]
)
async def test_bad_requests_are_400(server, fields):
    answer = await server.complete(**fields)
    if "max_tokens" in fields and (await server.call("GET", "/version")).json["version"] >= "0.32":
        assert answer.status == 200 and answer.json["usage"]["total_tokens"] <= 256  # it stops at the context's end
        return
    assert answer.status == 400 and answer.json["error"]["message"]


async def test_the_policy_check_is_safe_beside_running_rollouts(server, tmp_path):
    random_adapter(tmp_path / "trained", 1)
    random_adapter(tmp_path / "untrained", 1, scale=0)
    async with Proxy(ProxyConfig([server.url])) as proxy:
        assert await proxy.fleet.until(lambda: proxy.fleet.up, timeout=60)
        first = await proxy.broadcast.load(next(NAMES), str(tmp_path / "trained"))
        running = asyncio.gather(*(server.complete(first.model, **LONG) for _ in range(3)))
        await server.until_running(3)
        await proxy.broadcast.load(next(NAMES), str(tmp_path / "untrained"))
        assert [answer.status for answer in await running] == [200] * 3
    trained, untrained = (event["gap"] for event in proxy.records.events if event["event"] == "serving")
    assert untrained < NOISE_FLOAT32 < trained


@pytest.mark.parametrize("transport", ["bucket", "direct"])
async def test_through_the_proxy_a_reused_name_serves_its_new_weights(server, tmp_path, transport):
    name = next(NAMES)
    for seed in (1, 2):  # as two runs would: a new proxy, and the same name and path
        policy = random_adapter(tmp_path / name, seed, scale=0.2)
        async with Proxy(ProxyConfig([server.url], transport=transport)) as proxy:
            assert await proxy.fleet.until(lambda: proxy.fleet.up, timeout=60)
            front = Server(proxy.url, server.tolerance * 4)
            assert (await front.load(tmp_path / name, name))[1].status == 200
            answer = await front.complete(name, seed=1)
            assert answer.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
            assert front.agrees(answer, policy) and answer.json["model"] == name
            assert not [event for event in proxy.records.events if "message" in event]


async def test_two_proxies_with_one_name_each_get_their_own_weights_in_a_shared_batch(server, tmp_path):
    async with Proxy(ProxyConfig([server.url])) as first, Proxy(ProxyConfig([server.url])) as second:
        clients = []
        for seed, proxy in enumerate([first, second]):
            policy = random_adapter(tmp_path / str(seed), seed, scale=0.2)
            await proxy.broadcast.load("v1", str(tmp_path / str(seed)))
            clients += [(Server(proxy.url, server.tolerance * 4), policy)] * 2
        answers = await asyncio.gather(*(front.complete("v1", seed=1) for front, _ in clients))
    assert all(front.agrees(answer, policy) for (front, policy), answer in zip(clients, answers, strict=True))


async def test_a_trained_adapter_with_a_wrong_prefix_fails_to_load_on_the_only_replica(server, tmp_path):
    random_adapter(tmp_path / "a", 1)
    rename_tensors(tmp_path / "a", ".layers.", ".blocks.")
    async with Sync([server.url]) as sync:
        with pytest.raises(LoadError, match="exactly as the base model, though the adapter is trained"):
            await sync.load(next(NAMES), tmp_path / "a")


async def test_a_sync_serves_a_plain_name_that_an_earlier_one_left_with_its_own_weights(server, tmp_path):
    name = next(NAMES)
    for seed in (1, 2):
        policy = random_adapter(tmp_path / name, seed, scale=0.2)
        async with Sync([server.url], poll_s=0.2) as sync:
            await sync.load(name, tmp_path / name)
            assert Server(server.url, server.tolerance * 4).agrees(await server.complete(name, seed=1), policy)


@pytest.mark.parametrize("server", ["embedded"], indirect=True, scope="module")
async def test_the_embedded_engine_refuses_web_pages_and_settings_that_it_lacks(server):
    for headers in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
        async with aiohttp.request("POST", server.url + "/resume", headers=headers) as reply:
            assert reply.status == 403
    for key, value in {"response_format": {"type": "json_object"}, "presence_penalty": 1}.items():
        answer = await server.complete(**{key: value})
        assert answer.status == 400 and key in answer.text


async def test_a_delivery_in_pieces_takes_effect_and_is_removed_after_its_unload(server, tmp_path):
    policy, name = random_adapter(tmp_path / "a", 1), next(NAMES)
    edit_config(tmp_path / "a", padding="x" * 4_600_000)
    async with Proxy(ProxyConfig([server.url], transport="direct", poll_s=0.2)) as proxy:
        assert await proxy.fleet.until(lambda: proxy.fleet.up, timeout=60)
        version = await proxy.broadcast.load(name, str(tmp_path / "a"))
        shutil.rmtree(tmp_path / "a")
        assert server.agrees(await server.complete(version.model, max_tokens=30, seed=1), policy)
        delivered = Path((await server.call("GET", "/v1/models")).json["data"][-1]["root"])
        assert sorted(os.listdir(delivered)) == ["adapter_config.json", "adapter_model.safetensors"]
        await proxy.broadcast.unload(name)
        await eventually(lambda: not delivered.exists())
    assert (await server.complete()).status == 200


@pytest.mark.parametrize(("secret", "size", "status"), [(False, 10, 403), (True, 2**20 + 1, 413), (True, 10, 200)])
async def test_the_receiver_guards_its_route(server, secret, size, status):
    headers = {SECRET_HEADER: os.environ[SECRET_ENV]} if secret else {}
    url = f"{server.url}{ROUTE}/guarded?size={size}&offset=0"
    # Kept alive, as the proxy's is. A connection that closes on an unread body may lose the reply.
    async with aiohttp.ClientSession() as http, http.put(url, data=io.BytesIO(bytes(size)), headers=headers) as reply:
        assert reply.status == status
