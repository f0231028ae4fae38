"""An evaluation's adapter lives beside the trainer's, and neither disturbs the other."""

import asyncio

import pytest

from harness.replica import FakeReplica
from harness.rig import eventually, read_rows
from lorasync.proxy import forward
from lorasync.sync import policy_check
from lorasync.sync.versions import EVAL_PREFIX, supersedes

EVAL, LATER_EVAL = f"{EVAL_PREFIX}10", f"{EVAL_PREFIX}20"


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        ("v2", "v1", True),
        ("trl-policy-v10", "trl-policy-v9", True),
        ("trl-policy-a2-v1", "trl-policy-v40", True),
        ("trl-policy-a3-v1", "trl-policy-a2-v7", True),
        ("v1", "v2", False),
        ("trl-policy-v40", "trl-policy-a2-v1", False),
        ("other-v2", "trl-policy-v1", False),
        ("policy", "v1", False),
        ("green", "blue", False),
        ("policy_v2", "policy_v1", True),
        ("trl-policy-v2", "math", False),
        ("customer2", "customer1", False),
        ("customer-2", "customer-1", False),
        ("dev2", "dev1", False),
        (f"{EVAL_PREFIX}v2", f"{EVAL_PREFIX}v1", False),
        (EVAL, "blue", False),
        (EVAL, "trl-policy-v1", False),
        ("trl-policy-v11", EVAL, False),
        (LATER_EVAL, EVAL, False),
    ],
)
def test_only_a_later_version_of_the_same_policy_stands_in(new, old, expected):
    assert supersedes(new, old) == expected


async def test_neither_is_answered_by_the_others_weights(rig):
    await rig.start(records=rig.bucket)
    for effect, name in enumerate(["v1", "v2", EVAL, LATER_EVAL], 1):
        await rig.load(name, effect)
    await rig.unload("v1")
    await rig.unload(EVAL)
    assert (await rig.rollout("v1")).json["weights"] == 2
    assert (await rig.rollout(EVAL)).status == 404

    async def score(model):
        body, headers = {"model": model, "prompt": "a"}, {"X-Lorasync-Purpose": "eval"}
        return await rig.call("POST", "/v1/completions", json=body, headers=headers)

    assert (await score("v1")).status == 404
    assert (await score(LATER_EVAL)).json["weights"] == 4
    await rig.unload("v2")
    assert (await rig.rollout("v1")).status == 404
    await rig.stop_proxy()
    assert [row.get("purpose") for row in read_rows(rig.bucket / "routing.jsonl")] == [None, "eval"]


async def test_a_failed_one_does_not_end_the_trainers_pause(rig):
    await rig.start(sync="pause", pause_lease_s=3600)
    await rig.post("/pause?mode=keep")
    assert (await rig.load(EVAL, rank=8)).status == 400
    assert (await rig.call("GET", "/is_paused")).json["is_paused"]
    assert all(replica.paused for replica in rig.replicas)


async def test_a_slow_one_does_not_prolong_the_trainers_pause(rig):
    await rig.start(sync="pause", pause_lease_s=0.2, load_timeout_s=3600)
    await rig.post("/pause?mode=keep")
    load = asyncio.create_task(rig.post("/v1/load_lora_adapter", {"lora_name": EVAL, "lora_path": "/nowhere"}))
    await eventually(lambda: rig.events("resume"))
    assert not load.done()
    load.cancel()


async def test_its_requests_wait_out_a_long_pause(rig, monkeypatch):
    monkeypatch.setattr(forward, "WAIT_FOR_A_COPY_S", 0.05)
    await rig.start(sync="pause")
    await rig.post("/pause?mode=keep")
    assert (await rig.load(EVAL, 3)).status == 200
    request = asyncio.create_task(rig.rollout(EVAL))
    await asyncio.sleep(0.2)
    monkeypatch.undo()
    await asyncio.sleep(0.1)
    await rig.post("/resume")
    assert (await request).json["weights"] == 3


async def test_a_pause_that_begins_during_its_check_only_delays_the_check(rig, monkeypatch):
    await rig.start(1, sync="pause")
    real, paused = policy_check.probe, []

    async def pause_first(*arguments):
        if not paused:
            paused.append(await rig.post("/pause?mode=keep"))
        return await real(*arguments)

    monkeypatch.setattr(policy_check, "probe", pause_first)
    await rig.load(EVAL)
    await eventually(lambda: paused)
    await asyncio.sleep(0.2)
    monkeypatch.undo()
    await asyncio.sleep(0.1)
    await rig.post("/resume")
    await eventually(lambda: rig.events("serving"))
    assert rig.events("serving")[0]["gap"] == 1 and not rig.events("warning")


async def test_an_old_vllm_stays_paused_until_it_has_read_it(rig):
    (replica,) = (await rig.start([FakeReplica(version="0.22.1")])).replicas
    replica.read_s = 3600
    await rig.post("/pause?mode=keep")
    load = asyncio.create_task(rig.load(EVAL))
    await eventually(lambda: replica.reading)
    await rig.post("/resume")
    await asyncio.sleep(0.1)
    assert replica.paused
    await rig.unload(EVAL)
    await eventually(lambda: not replica.paused)
    assert (await load).status == 400


async def test_a_replica_that_lacks_it_is_still_waited_for(rig):
    await rig.start(grace_s=0.1)
    rig.late(1, 3600, miss_s=0)
    await rig.load(EVAL)
    await eventually(lambda: len(rig.replicas[1].posts("/v1/load")) > 2)
    object.__setattr__(rig.proxy.sync.settings, "grace_s", 3600)
    load = asyncio.create_task(rig.load("v1"))
    await eventually(lambda: "v1" in rig.replicas[0].held)
    assert not (await asyncio.wait([load], timeout=0.2))[0]
    rig.replicas[1].mount.lag_s = 0
    await load
    assert rig.events("published")[-1]["lacking"] == []
