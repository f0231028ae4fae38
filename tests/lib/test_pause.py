import asyncio

from harness.gateway import Fault
from harness.replica import FakeReplica
from harness.rig import eventually


def paused(rig):
    return [replica.paused for replica in rig.replicas]


async def pause(rig):
    """A short lease may end before the caller looks, so the replicas' own record is the proof."""
    await rig.post("/pause?mode=keep")
    assert [replica.times_paused for replica in rig.replicas] == [1, 1]


async def test_overlap_does_not_pass_the_pause_on(rig):
    await rig.start()
    assert (await rig.post("/pause?mode=keep")).json == {"status": "paused"}
    assert await rig.servers_of("base") == {0, 1}
    assert not any(replica.posts("/pause") for replica in rig.replicas)


async def test_pause_mode_is_the_published_sync_with_the_query_kept(rig):
    await rig.start(sync="pause")
    await rig.post("/pause?mode=keep&clear_cache=false")
    assert (await rig.load("v1")).status == 200
    assert paused(rig) == [True, True]
    assert rig.replicas[0].posts("/pause")[0][0] == "/pause?mode=keep&clear_cache=false"
    await rig.post("/resume")
    assert paused(rig) == [False, False]
    await eventually(lambda: rig.serving("v1") == {0, 1})


async def test_an_old_vllm_makes_overlap_fall_back_to_pause(rig):
    await rig.start([FakeReplica(0), FakeReplica(1, version="0.22.1")])
    assert "0.27.1" in rig.events("warning")[0]["message"]
    await rig.post("/pause?mode=keep")
    assert paused(rig) == [True, True]


async def test_an_old_vllm_is_paused_for_a_late_load_too(rig):
    await rig.start([FakeReplica(seed, version="0.22.1") for seed in (0, 1)], grace_s=0.05)
    rig.late(1, 0.4, miss_s=0)
    await rig.load("v1")
    await eventually(lambda: rig.serving("v1") == {0, 1} and paused(rig) == [False, False])
    assert [replica.loads_while_running for replica in rig.replicas] == [0, 0]


async def test_a_trainer_that_dies_after_the_pause_leaves_nobody_paused(rig):
    await rig.start(sync="pause", pause_lease_s=0.2)
    await pause(rig)
    await eventually(lambda: paused(rig) == [False, False])


async def test_a_trainer_that_dies_after_the_load_leaves_nobody_paused(rig):
    await rig.start(sync="pause", pause_lease_s=0.5)
    await pause(rig)
    await rig.load("v1")
    await eventually(lambda: paused(rig) == [False, False])


async def test_a_trainer_that_dies_during_the_load_leaves_nobody_paused(rig):
    await rig.start(sync="pause", pause_lease_s=3600, load_timeout_s=3600)
    await pause(rig)
    load = asyncio.create_task(rig.post("/v1/load_lora_adapter", {"lora_name": "v1", "lora_path": "/nowhere"}))
    await eventually(lambda: rig.replicas[0].posts("/v1/load"))
    load.cancel()
    await eventually(lambda: paused(rig) == [False, False])


async def test_a_failed_load_resumes(rig):
    await rig.start(sync="pause", pause_lease_s=3600)
    await pause(rig)
    assert (await rig.load("v1", rank=8)).status == 400
    await eventually(lambda: paused(rig) == [False, False])


async def test_a_missed_resume_is_made_up(rig):
    await rig.start(sync="pause")
    await pause(rig)
    rig.gateways[1].faults = [Fault("status", "/resume", times=3)]
    assert (await rig.post("/resume")).status == 200
    await eventually(lambda: paused(rig) == [False, False])


async def test_a_proxy_resumes_when_it_stops_and_when_it_starts(rig):
    await rig.start(sync="pause")
    await pause(rig)
    await rig.stop_proxy()
    assert paused(rig) == [False, False]
    rig.replicas[0].paused = True
    await rig.new_proxy()
    assert paused(rig) == [False, False]


async def test_a_long_pause_is_no_stall(rig):
    await rig.start(sync="pause", stall_s=0.2)
    await pause(rig)
    rollout = asyncio.create_task(rig.rollout("base"))
    await asyncio.sleep(0.6)
    await rig.post("/resume")
    assert (await rollout).status == 200
    assert not rig.events("down")


async def test_a_replica_that_is_set_aside_as_it_pauses_can_return_during_that_pause(rig):
    await rig.start(1, sync="pause", pause_lease_s=3600)
    rig.gateways[0].faults = [held_pause, held_health] = [Fault("hang", "/pause"), Fault("hang", "/health")]
    pausing = asyncio.create_task(rig.post("/pause?mode=keep"))
    await eventually(lambda: rig.events("pause"))
    rig.proxy.sync.watcher.set_aside(rig.proxy.fleet.replicas[0], "a test")
    rig.gateways[0].faults.remove(held_pause)
    await pausing
    rig.gateways[0].faults.remove(held_health)
    await eventually(lambda: rig.proxy.fleet.up, timeout=8)
