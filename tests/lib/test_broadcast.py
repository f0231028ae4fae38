import asyncio
import shutil

import pytest

from harness.files import write_adapter
from harness.gateway import Fault
from harness.replica import FakeReplica
from harness.rig import eventually
from lorasync.sync import watch

LOAD = "/v1/load_lora_adapter"


async def test_a_load_reaches_every_replica_and_an_unload_clears_them(rig):
    await rig.start(3)
    assert (await rig.load("v1")).status == 200
    assert await rig.servers_of("v1") == {0, 1, 2}
    assert (await rig.unload("v1")).status == 200
    assert [replica.adapters for replica in rig.replicas] == [{}, {}, {}]
    assert (await rig.unload("v1")).status == 404


@pytest.mark.parametrize(
    ("bucket", "cause"),
    [({"lag_s": 0.3, "miss_s": 0.1}, "No adapter found"), ({"lag_s": 0, "partial_s": 0.4}, "incomplete metadata")],
)
async def test_a_late_or_truncated_adapter_is_retried(rig, bucket, cause):
    await rig.start()
    rig.late(1, **bucket)
    assert (await rig.load("v1")).status == 200
    assert rig.serving("v1") == {0, 1}
    assert cause in next(e for e in rig.events("loaded") if e["replica"] == 1)["retried_for"]


async def test_a_config_without_its_weights_is_retried(rig):
    await rig.start()
    path = write_adapter(rig.bucket / "v1")
    (rig.bucket / "v1" / "adapter_model.safetensors").unlink()
    load = asyncio.create_task(rig.post(LOAD, {"lora_name": "v1", "lora_path": path}))
    await eventually(lambda: len(rig.replicas[0].posts(LOAD)) > 2)
    write_adapter(rig.bucket / "v1")
    assert (await load).status == 200


@pytest.mark.parametrize(
    "fault", [{"kind": "reset"}, *({"kind": "status", "status": s} for s in (401, 404, 429, 502, 504))]
)
async def test_gateway_trouble_during_a_load_passes(rig, fault):
    await rig.start()
    rig.gateways[1].faults = [Fault(path=LOAD, times=3, **fault)]
    assert (await rig.load("v1")).status == 200
    assert await rig.servers_of("v1") == {0, 1}


async def test_a_lost_reply_counts_as_loaded_and_costs_no_cache(rig):
    await rig.start()
    await rig.load("v1")
    resets = len(rig.replicas[1].posts("/reset"))
    rig.gateways[1].faults = [Fault("lose_reply", LOAD, times=1)]
    assert (await rig.load("v2")).status == 200
    assert await rig.servers_of("v2") == {0, 1}
    assert len(rig.replicas[1].posts("/reset")) == resets


async def test_a_permanent_error_names_replica_and_cause_and_is_undone(rig):
    await rig.start([FakeReplica(0, max_lora_rank=8), FakeReplica(1)], load_timeout_s=3600)
    answer = await rig.load("v1", rank=8)
    assert answer.status == 400
    assert f"replica 1 ({rig.gateways[1].url})" in answer.text and "greater than max_lora_rank" in answer.text
    await eventually(lambda: not any(replica.adapters for replica in rig.replicas))
    assert (await rig.rollout("v1")).status == 404


async def test_a_replica_without_the_load_route_is_named(rig):
    await rig.start(load_timeout_s=3600)
    rig.replicas[0].lora_routes = False
    answer = await rig.load("v1")
    assert answer.status == 400 and "replica 0" in answer.text and "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in answer.text


async def test_a_token_that_stops_working_is_reported_without_the_long_wait(rig, monkeypatch):
    monkeypatch.setattr(watch, "REFUSAL_PATIENCE_S", 0.5)
    await rig.start(load_timeout_s=3600)
    for gateway in rig.gateways:
        gateway.faults = [Fault("status", status=401)]
    answer = await rig.load("v1")
    assert answer.status == 400 and "token" in answer.text


async def test_an_adapter_that_never_appears_times_out_with_the_reason_and_not_404(rig):
    await rig.start(load_timeout_s=0.3)
    answer = await rig.post(LOAD, {"lora_name": "v1", "lora_path": str(rig.bucket / "nowhere")})
    assert answer.status == 504 and answer.text.count("No adapter found") == 2


async def test_a_slow_mount_gets_no_rollouts_until_it_catches_up(rig):
    await rig.start(grace_s=0.1)
    rig.late(1, 3600, miss_s=0)
    assert (await rig.load("v1")).status == 200
    assert await rig.servers_of("v1") == {0}
    rig.replicas[1].mount.lag_s = 0
    await eventually(lambda: rig.serving("v1") == {0, 1})
    assert await rig.servers_of("v1") == {0, 1}


async def test_the_grace_period_starts_at_the_first_success(rig):
    await rig.start(grace_s=0.5)
    for index in (0, 1):
        rig.late(index, 0.8, miss_s=0)
    assert (await rig.load("v1")).status == 200
    assert rig.events("published")[0]["lacking"] == []


async def test_a_broken_mount_slows_only_one_sync(rig):
    await rig.start(grace_s=0.2)
    rig.late(1, 3600)
    await rig.load("v1")
    rig.proxy.broadcast._grace_s = 3600
    assert (await asyncio.wait_for(rig.load("v2"), 20)).status == 200


@pytest.mark.parametrize("new_proxy", [False, True])
@pytest.mark.parametrize("unloaded", [False, True])
async def test_a_name_published_again_serves_new_weights_and_no_old_cache(rig, new_proxy, unloaded):
    await rig.start()
    await rig.load("v1", effect=1.0)
    await rig.servers_of("v1")
    if unloaded:
        await rig.unload("v1")
    if new_proxy:
        await rig.new_proxy()
    assert (await rig.load("v1", effect=2.0)).status == 200
    answers = [await rig.rollout("v1") for _ in range(4)]
    assert {(a.replica, a.json["weights"], a.json["cache_from"]) for a in answers} == {(0, 2.0, 2.0), (1, 2.0, 2.0)}


@pytest.mark.parametrize("new_proxy", [False, True])
async def test_a_mount_that_still_shows_the_old_files_cannot_serve_them(rig, new_proxy):
    await rig.start()
    for index in (0, 1):
        rig.late(index, 0.3, miss_s=0)
    await rig.load("v1", effect=1.0)
    if new_proxy:
        await rig.new_proxy()
    shutil.rmtree(rig.bucket / "v1")
    await rig.load("v1", effect=2.0)
    assert [replica.adapters["v1"][1] for replica in rig.replicas] == [2.0, 2.0]
    for name in ("v1", "v2"):
        await rig.load(name, folder="elsewhere-" + name)
        await rig.unload(name)
    assert not list(rig.bucket.glob("v1-*"))


async def test_nor_can_it_when_the_name_was_unloaded_or_on_a_second_resume(rig):
    await rig.start(1)
    rig.late(0, 0.2, miss_s=0)
    for name in ("v1", "v2"):
        await rig.load(name, effect=1.0)
    await rig.unload("v1")
    for effect in (2.0, 3.0):
        await rig.new_proxy()
        await rig.load("v1", effect)
        assert (await rig.rollout("v1")).json["weights"] == effect


async def test_a_rollout_running_on_the_old_weights_is_redone(rig):
    await rig.start(1)
    await rig.load("v1", effect=1.0)
    rig.replicas[0].hold = True
    rollout = asyncio.create_task(rig.rollout("v1"))
    await eventually(lambda: rig.replicas[0].open)
    await rig.load("v1", effect=2.0)
    rig.replicas[0].hold = False
    answer = (await rollout).json
    assert (answer["weights"], answer["cache_from"]) == (2.0, 2.0)


async def test_a_name_the_replicas_held_before_this_proxy_is_served(rig):
    await rig.start()
    await rig.load("v1")
    await rig.new_proxy()
    assert await rig.servers_of("v1") == {0, 1}


async def test_an_unload_that_was_missed_is_made_up(rig):
    await rig.start()
    await rig.load("v1")
    rig.gateways[1].faults = [Fault("status", "/v1/unload", times=2)]
    assert (await rig.unload("v1")).status == 200
    await eventually(lambda: not rig.replicas[1].adapters)
