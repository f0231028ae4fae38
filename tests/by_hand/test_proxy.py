"""The hand-built proxy and lib's, asked the same things over HTTP. They part only where notebook 05 says so."""

import asyncio
import json
import os
import random
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestServer, unused_port

from lorasync.proxy import Router
from support.by_hand import FOLDER
from support.commands import Command
from support.rig import TOKEN, Rig, eventually

by_hand = SimpleNamespace(**runpy.run_path(FOLDER / "proxy.py"))
PATIENCE_S = 1.5


class LibRig(Rig):
    async def new_proxy(self, **options):
        await super().new_proxy(sync="pause", routing="published", load_timeout_s=PATIENCE_S, **options)


class HandRig(Rig):
    async def new_proxy(self, **_):
        fleet = by_hand.Fleet([gateway.url for gateway in self.gateways], TOKEN, by_hand.Router(by_hand.choose).route)
        fleet.tries = int(PATIENCE_S / 0.25)
        server = await self.enter_async_context(TestServer(by_hand.make_app(fleet)))
        self.proxy = SimpleNamespace(url=str(server.make_url("")))

    async def stop_proxy(self):
        pass


@pytest.fixture(params=[HandRig, LibRig], ids=["by_hand", "lib"])
async def rig(request, tmp_path):
    async with request.param(tmp_path) as rig:
        yield await rig.start()


def holders(rig, name):
    return [name in replica.held for replica in rig.replicas]


async def test_it_answers_what_trl_asks_at_the_start(rig):
    assert (await rig.call("GET", "/health")).status == 200
    config = (await rig.call("GET", "/server_info?config_format=json")).json["vllm_config"]
    assert (config["lora_config"]["max_loras"], config["parallel_config"]["data_parallel_size"]) == (6, 1)
    assert (await rig.call("GET", "/v1/models")).json["data"][0]["max_model_len"] == 4096


@pytest.mark.parametrize("headers", [{"Origin": "https://page.example"}, {"Host": "page.example:8000"}])
async def test_it_refuses_a_web_page(rig, headers):
    assert (await rig.call("POST", "/pause", headers=headers)).status == 403
    assert not any(replica.paused for replica in rig.replicas)


async def test_it_passes_on_no_other_route(rig):
    assert (await rig.post("/collective_rpc", {})).status == 404
    assert not any(replica.posts("/collective_rpc") for replica in rig.replicas)


async def test_a_sync_reaches_every_replica_and_aborts_no_rollout(rig):
    await rig.load("v1", effect=1)
    running = await rig.open_rollouts("v1")
    assert (await rig.post("/pause?mode=keep")).status == 200
    assert all(replica.paused for replica in rig.replicas)
    assert (await rig.load("v2", effect=2)).status == (await rig.post("/resume")).status == 200
    assert holders(rig, "v2") == [True, True] and not any(replica.paused for replica in rig.replicas)
    old = [(answer.json["weights"], answer.json["choices"][0]["finish_reason"]) for answer in await rig.finish(running)]
    assert old == [(1, "stop")] * 4
    assert (await rig.rollout("v2")).json["weights"] == 2
    assert (await rig.unload("v1")).status == 200
    await eventually(lambda: holders(rig, "v1") == [False, False])


async def test_a_rollout_arrives_unchanged_and_so_does_a_refusal(rig):
    await rig.load("v1")
    body = {"model": "v1", "prompt": [5] * 40, "seed": 2**63 - 1, "temperature": 0.7, "user": "é"}
    answer = await rig.post("/v1/completions", body)
    assert answer.status == 200 and answer.headers["Content-Type"].startswith("application/json")
    received = [json.loads(raw) for replica in rig.replicas for _, _, raw in replica.posts("/v1/completions")]
    assert [sent["model"][:2] for sent in received if sent | {"model": "v1"} == body] == ["v1"]  # lib adds a suffix
    refusal = await rig.rollout("v1", max_tokens=5000)
    assert refusal.status == 400 and "maximum context length" in refusal.text


@pytest.mark.parametrize("mount", [{"lag_s": 0.3}, {"lag_s": 0, "partial_s": 0.3}], ids=["late", "half there"])
async def test_a_load_waits_for_a_slow_mount(rig, mount):
    rig.late(1, miss_s=0.05, **mount)
    assert (await rig.load("v1")).status == 200
    assert holders(rig, "v1") == [True, True] and len(rig.replicas[1].posts("/v1/load")) > 1


async def test_a_load_that_one_replica_refuses_is_undone(rig):
    rig.replicas[0].settings["max_lora_rank"] = 8
    answer = await rig.load("v1", rank=8)
    assert answer.status not in (200, 404) and "max_lora_rank" in answer.text
    await eventually(lambda: holders(rig, "v1") == [False, False])


async def test_a_folder_that_never_comes_is_not_answered_with_404(rig):
    answer = await rig.load_from("v1", str(rig.bucket / "nowhere"))
    assert answer.status >= 500 and "No adapter found" in answer.text


async def test_a_group_stays_together_until_its_replica_is_nine_ahead(rig):
    await rig.load("v1")
    for replica in rig.replicas:
        replica.hold = True
    running = []
    for count in range(1, 11):
        running.append(asyncio.create_task(rig.rollout("v1", prompt=[9] * 40)))
        await eventually(lambda count=count: sum(replica.open for replica in rig.replicas) == count)
    assert sorted(replica.open for replica in rig.replicas) == [1, 9]
    await rig.finish(running)


async def test_a_rollout_that_the_trainer_gives_up_is_aborted_and_no_longer_counts(rig):
    await rig.load("v1")
    for task in await rig.open_rollouts("v1"):
        task.cancel()
    await eventually(lambda: not any(replica.open for replica in rig.replicas))
    assert {answer.status for answer in await rig.finish(await rig.open_rollouts("v1"))} == {200}


@pytest.mark.parametrize("dead", [0, 1])
async def test_a_dead_replicas_rollouts_are_answered_by_the_other(rig, dead):
    await rig.load("v1")
    running = await rig.open_rollouts("v1")
    await rig.replicas[dead].stop()
    assert [answer.status for answer in await rig.finish(running)] == [200] * 4


async def test_only_the_hand_built_one_serves_a_reused_name_from_the_old_cache(rig):
    for effect in (1, 2):
        await rig.load("v1", effect=effect, folder=f"run-{effect}")
        reply = (await rig.rollout("v1")).json
        await rig.unload("v1")
    assert (reply["weights"], reply["cache_from"]) == (2, 1 if isinstance(rig, HandRig) else 2)


async def test_only_the_hand_built_one_fails_every_load_while_a_replica_is_dead(rig):
    await rig.replicas[1].stop()
    for name in ("v1", "v2"):
        outcome = (await rig.load(name)).status, name in rig.replicas[0].held
        assert outcome == ((502, False) if isinstance(rig, HandRig) else (200, True))


@pytest.mark.parametrize("replicas", [2, 3, 8])
def test_both_follow_the_published_rule(replicas):
    """Loads never tie here: lib then takes the replicas in turn, and the hand-built one takes the first."""
    rng, ours, libs = random.Random(replicas), by_hand.Router(by_hand.choose, 4), Router(replicas, "published", 4)
    kinds = set()
    for _ in range(2000):
        prompt = [0] * 6 + [rng.randrange(30)] * 5 + [rng.randrange(2)] * rng.randrange(8)
        busy, adapter = rng.sample(range(20), replicas), f"v{rng.randrange(9)}"
        decision = libs.route(prompt, dict(enumerate(busy)), adapter)
        assert ours.route({"prompt": prompt, "model": adapter}, busy) == decision.replica
        kinds.add(decision.kind)
    assert kinds == {"affinity", "spill", "unmatched"}


async def test_the_command_serves_with_the_named_token_and_never_shows_it(tmp_path):
    async with HandRig(tmp_path) as rig:
        await rig.start()
        port, program = unused_port(), [sys.executable, FOLDER / "proxy.py"]
        flags = ["--port", str(port), "--token-env", "MINE", *(f"--replica={gateway.url}" for gateway in rig.gateways)]
        rig.proxy.url = f"http://127.0.0.1:{port}"
        with Command(tmp_path / "log", *flags, program=program, env={"MINE": TOKEN, "PYTHONUNBUFFERED": "1"}) as proxy:
            await eventually(lambda: "Running on" in proxy.output)
            assert (await rig.load("v1")).status == (await rig.rollout("v1")).status == 200
        assert TOKEN not in proxy.output
    unset = subprocess.run([*program, *flags], capture_output=True, text=True, env=os.environ | {"MINE": ""})
    assert unset.returncode == 2 and "--token-env names is not set" in unset.stderr
