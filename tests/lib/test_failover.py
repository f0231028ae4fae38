import asyncio

import pytest

from harness.gateway import Fault
from harness.rig import eventually
from lorasync.proxy.abandoned import OPEN_AFTER_S
from lorasync.sync.replica import Standing


@pytest.mark.parametrize("how", ["dies", "hangs", "is stuck but healthy"])
async def test_a_failed_replica_is_set_aside_and_its_rollouts_move(rig, how):
    await rig.start()
    await rig.load("v1")
    rollouts = await rig.open_rollouts("v1")
    if how == "dies":
        await asyncio.sleep(OPEN_AFTER_S)
        await rig.replicas[1].stop()
    elif how == "hangs":
        rig.gateways[1].faults = [Fault("hang")]
    else:
        rig.replicas[1].stuck = True
    rig.replicas[0].hold = False
    assert {(answer.status, answer.replica) for answer in await asyncio.gather(*rollouts)} == {(200, 0)}
    await eventually(lambda: rig.events("down"))
    assert (await rig.call("GET", "/health")).status == 200
    assert (await rig.load("v2")).status == 200
    assert await rig.servers_of("v2") == {0}
    await eventually(lambda: sum(event["rollouts"] for event in rig.events("abandoned")) == 2)
    assert (await rig.call("GET", "/stats")).json["replicas"][1]["counts"]["abandoned"] == 2
    assert ':abandoned_total{replica="1"} 2' in (await rig.call("GET", "/metrics")).text


async def test_a_long_silent_rollout_is_no_fault(rig):
    await rig.start(stall_s=0.2)
    rollouts = await rig.open_rollouts("base")
    await asyncio.sleep(0.8)
    for replica in rig.replicas:
        replica.hold = False
    await asyncio.gather(*rollouts)
    assert not rig.events("down") and not any(replica.aborted for replica in rig.replicas)


async def test_answers_are_progress_when_the_metrics_page_fails(rig):
    await rig.start(1, stall_s=0.5)
    await eventually(lambda: rig.replicas[0].tokens)
    await asyncio.sleep(0.1)
    rig.gateways[0].faults = [Fault("status", "/metrics")]
    rig.replicas[0].hold = True
    long_one = asyncio.create_task(rig.rollout("base"))
    for _ in range(20):
        await rig.rollout("base", max_tokens=1)
        await asyncio.sleep(0.05)
    rig.replicas[0].hold = False
    assert (await long_one).status == 200 and not rig.events("down")


async def test_a_rollout_that_a_replica_aborts_is_redone(rig):
    await rig.start()
    rig.replicas[0].finish_reason = "abort"
    assert await rig.servers_of("base") == {1}


async def test_a_hang_that_outlasts_its_version_is_served_from_a_live_one(rig):
    await rig.start(grace_s=0.01, stall_s=3600, check_policy=False)
    await rig.load("v1", effect=1.0)
    rollouts = await rig.open_rollouts("v1")
    rig.replicas[0].hold = False
    await rig.load("v2", effect=2.0)
    await rig.unload("v1")
    await rig.replicas[1].stop()
    late = [answer for answer in await asyncio.gather(*rollouts) if answer.json["model"] == "v2"]
    assert [(a.json["weights"], a.headers["X-Lorasync-Served-Model"]) for a in late] == [(2.0, "v2")] * 2
    assert rig.proxy.records.counts["substituted", 0] == 2


async def test_a_restarted_replica_gets_the_live_versions_only(rig):
    await rig.start()
    for name in ("v1", "v2"):
        await rig.load(name)
    await rig.replicas[1].stop()
    await eventually(lambda: rig.events("down"))
    await rig.load("v3")
    await rig.unload("v1")
    await rig.replicas[1].start()
    await eventually(lambda: rig.serving("v2") == rig.serving("v3") == {0, 1})
    assert set(rig.replicas[1].held) == {"v2", "v3"}


async def test_a_restart_between_two_health_checks_is_noticed(rig):
    await rig.start()
    await rig.load("v1")
    rig.replicas[1].adapters.clear()
    await rig.servers_of("v1")
    await eventually(lambda: "v1" in rig.replicas[1].held and rig.serving("v1") == {0, 1})


async def test_a_stuck_engine_stays_out_until_it_makes_a_token(rig):
    await rig.start(stall_s=0.2)
    rig.replicas[1].stuck = True
    await asyncio.gather(*(rig.rollout("base") for _ in range(4)))
    await asyncio.sleep(0.3)
    assert await rig.servers_of("base") == {0}
    rig.replicas[1].stuck = False
    await eventually(lambda: len(rig.proxy.fleet.up) == 2)


async def test_a_replica_that_returns_with_other_flags_stays_out(rig):
    await rig.start()
    await rig.load("v1")
    await rig.replicas[1].stop()
    await eventually(lambda: rig.events("down"))
    rig.replicas[1].settings["model"] = "other"
    await rig.replicas[1].start()
    await eventually(lambda: "serves other" in rig.proxy.fleet.replicas[1].why_down)
    assert await rig.servers_of("v1") == {0}
    assert (await rig.call("GET", "/health")).status == 200


async def test_with_no_replica_left_it_answers_503_and_keeps_trying(rig):
    await rig.start()
    await rig.load("v1")
    for replica in rig.replicas:
        await replica.stop()
    await eventually(lambda: not rig.proxy.fleet.up)
    assert [(await rig.rollout(model)).status for model in ("v1", "base", "unheard-of")] == [503] * 3
    load = asyncio.create_task(rig.load("v2"))
    await rig.replicas[0].start()
    assert (await load).status == 200
    assert await rig.servers_of("v1") == {0}


@pytest.mark.parametrize("sync", ["overlap", "pause"])
async def test_a_load_or_a_pause_does_not_excuse_the_time_that_a_replica_was_silent(rig, monkeypatch, sync):
    """The verdict is driven poll by poll, as the default waits would do it."""
    await rig.start(sync=sync, stall_s=10, silent_s=3600, grace_s=0.01, pause_lease_s=3600)
    await rig.load("v1")
    rollouts = await rig.open_rollouts("v1")
    watcher, silent = rig.proxy.rollout_watcher, rig.proxy.fleet.replicas[1]
    await rig.post("/pause?mode=keep")
    rig.replicas[1].read_s = 3600
    await rig.load("v2")
    await eventually(lambda: silent.loading)
    rig.gateways[1].faults = [Fault("hang")]
    await asyncio.sleep(0.2)
    polls = 0
    with monkeypatch.context() as patch:
        patch.setattr(watcher, "_poll_s", 1.0)
        while silent.up:
            polls += 1
            if polls == 5:  # when its first health check and its metrics page time out
                silent.standing, watcher._progress[silent].visible = Standing.SUSPECT, False
            await watcher._judge_progress(silent)
    assert 11 <= polls <= 13
    await rig.post("/resume")
    assert {answer.replica for answer in await rig.finish(rollouts)} == {0}


async def test_a_pause_on_a_replica_that_answers_is_not_held_against_it_later(rig):
    await rig.start(sync="pause", stall_s=0.5, silent_s=3600)
    rollouts = await rig.open_rollouts("base")
    await rig.post("/pause?mode=keep")
    await asyncio.sleep(0.8)
    rig.gateways[1].faults = [Fault("status", "/health", times=2)]
    await eventually(lambda: not rig.gateways[1].faults[0].times)
    await rig.post("/resume")
    assert {answer.status for answer in await rig.finish(rollouts)} == {200} and not rig.events("down")
