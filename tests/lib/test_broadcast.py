import asyncio
import gc
import shutil
import weakref
from collections.abc import Sized

import pytest

from harness.files import write_adapter
from harness.gateway import Fault
from harness.replica import FakeReplica
from harness.rig import eventually
from lorasync.sync import versions, watch

LOAD = "/v1/load_lora_adapter"


async def test_a_load_reaches_every_replica_and_an_unload_clears_them(rig):
    await rig.start(3)
    assert (await rig.load("v1")).status == 200
    assert await rig.servers_of("v1") == {0, 1, 2}
    assert (await rig.unload("v1")).status == 200
    assert [replica.held for replica in rig.replicas] == [{}, {}, {}]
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
    rig.gateways[1].faults = [Fault("lose_reply", LOAD, times=1)]
    assert (await rig.load("v2")).status == 200
    assert await rig.servers_of("v2") == {0, 1}
    assert not rig.replicas[1].posts("/reset")


async def test_a_permanent_error_names_replica_and_cause_and_is_undone(rig):
    await rig.start([FakeReplica(0, max_lora_rank=8), FakeReplica(1)], load_timeout_s=3600)
    answer = await rig.load("v1", rank=8)
    assert answer.status == 400
    assert f"replica 1 ({rig.gateways[1].url})" in answer.text and "greater than max_lora_rank" in answer.text
    await eventually(lambda: not any(replica.held for replica in rig.replicas))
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
    object.__setattr__(rig.proxy.sync.settings, "grace_s", 3600)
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
        await rig.kill_proxy()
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
        await rig.kill_proxy()
        await rig.new_proxy()
    shutil.rmtree(rig.bucket / "v1")
    await rig.load("v1", effect=2.0)
    assert [(await rig.rollout("v1")).json["weights"] for _ in range(4)] == [2.0] * 4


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


async def test_an_unload_that_was_missed_is_made_up(rig):
    await rig.start()
    await rig.load("v1")
    rig.gateways[1].faults = [Fault("status", "/v1/unload", times=2)]
    assert (await rig.unload("v1")).status == 200
    await eventually(lambda: not rig.replicas[1].held)


@pytest.mark.parametrize(("gone", "other"), [("math", "poetry"), ("customer1", "customer2")])
async def test_an_unloaded_name_is_not_answered_by_an_unrelated_adapter(rig, gone, other):
    await rig.start(1)
    for name in (gone, other):
        await rig.load(name)
    await rig.unload(gone)
    assert [(await rig.rollout(name)).status for name in (gone, other)] == [404, 200]


@pytest.mark.parametrize(
    ("transport", "rank", "gone"), [("bucket", None, True), ("bucket", 8, True), ("direct", None, False)]
)
async def test_a_failed_load_of_a_live_name_says_whether_the_working_version_is_gone(rig, transport, rank, gone):
    await rig.start(1, transport=transport, load_timeout_s=0.5)
    bad = write_adapter(rig.bucket / "bad", rank=rank) if rank else "/nowhere"
    assert "unloaded" not in (await rig.load_from("v1", bad)).text
    await rig.load("v1")
    answer = await rig.load_from("v1", bad)
    assert answer.status != 200 and ("What v1 held before was unloaded" in answer.text) == gone
    assert (await rig.rollout("v1")).status == (404 if gone else 200)


async def test_a_long_run_keeps_no_old_version_and_only_so_many_names(rig, monkeypatch):
    monkeypatch.setattr(versions, "KEPT", 10)
    await rig.start(1, check_policy=False)
    made = weakref.WeakSet()
    for number in range(1, 41):
        await rig.load(f"v{number}", effect=number, folder=f"{number}/adapter")
        made.add(rig.proxy.broadcast.live[f"v{number}"])
        await rig.rollout(f"v{number}")
        await rig.unload(f"v{number - 1}")
    gc.collect()
    sync = rig.proxy.broadcast
    parts = [sync, sync._installer(rig.proxy.fleet.replicas[0]), sync.delivery]
    sizes = [len(value) for part in parts for value in vars(part).values() if isinstance(value, Sized)]
    assert len(made) == 1 and max(sizes) <= 12
    for name in ("v1", "v39"):  # forgotten or not, a name finds no old cache
        await rig.load(name, effect=99)
        assert (await rig.rollout(name)).json["cache_from"] == 99


async def test_nothing_relies_on_what_vllm_0_32_does_otherwise(rig):
    """It has another version, misses the cache for a reused name, and cuts an over-long `max_tokens` short."""

    class Newer(FakeReplica):
        def _load(self, name, folder):
            self.cache.pop(name, None)
            return super()._load(name, folder)

        async def complete(self, request, body):
            return await super().complete(request, body | {"max_tokens": min(body.get("max_tokens", 5), 4000)})

    await rig.start([Newer(version="0.32.0+cpu")])
    for effect in (1, 2):
        await rig.post("/pause?mode=keep")
        await rig.load("v1", effect)
        answer = (await rig.rollout("v1", max_tokens=5000)).json
        assert answer["weights"] == answer["cache_from"] == effect
    assert not rig.events("warning") and not rig.replicas[0].times_paused
