import asyncio

import pytest

from harness.gateway import Fault
from harness.replica import FakeReplica
from harness.rig import eventually
from lorasync.sync import policy_check
from lorasync.sync.fleet import all_of
from lorasync.sync.policy_check import Probe, judge


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("sync", ["overlap", "pause"])
async def test_a_replica_serving_the_base_model_is_named_and_gets_no_rollouts(rig, count, sync):
    await rig.start(count, sync=sync)
    rig.replicas[1].ignores_adapters = True
    await rig.post("/pause?mode=keep")
    assert (await rig.load("v1")).status == 200
    await rig.post("/resume")
    assert 1 not in await rig.servers_of("v1")
    await eventually(lambda: rig.events("barred"))
    (event,) = rig.events("barred")
    assert event["replica"] == 1 and rig.gateways[1].url in event["message"]


@pytest.mark.parametrize("rounding", [[2e-7], [5e-5, 5e-5, 0.0]])
async def test_rounding_that_depends_on_the_batch_does_not_hide_it(rig, monkeypatch, rounding):
    await rig.start()
    scores, errors = policy_check._scores, iter(rounding)

    async def in_another_batch(replica, model):
        error = next(errors) if replica.index and model != "base" else 0
        return [[value + error for value in row] for row in await scores(replica, model)]

    monkeypatch.setattr(policy_check, "_scores", in_another_batch)
    rig.replicas[1].ignores_adapters = True
    await rig.load("v1")
    assert await rig.servers_of("v1") == {0}


async def test_one_good_replica_outweighs_two_bad(rig):
    await rig.start(3)
    rig.replicas[0].ignores_adapters = rig.replicas[2].ignores_adapters = True
    await rig.load("v1")
    assert await rig.servers_of("v1") == {1}


async def test_a_witness_that_comes_late_still_bars(rig):
    await rig.start(grace_s=0.05)
    rig.replicas[0].ignores_adapters = True
    rig.late(1, 3600, miss_s=0)
    await rig.load("v1")
    rig.replicas[1].mount.lag_s = 0
    await eventually(lambda: rig.serving("v1") == {1})


async def test_a_replica_that_was_caught_needs_no_new_witness_until_it_mends(rig):
    await rig.start()
    rig.replicas[1].ignores_adapters = True
    await rig.load("v1")
    rig.gateways[0].faults = [Fault("status", "/v1/completions", times=6, status=400)]
    await rig.load("v2")
    assert await rig.servers_of("v2") == {0}
    rig.replicas[1].ignores_adapters = False
    await rig.load("v3")
    assert await rig.servers_of("v3") == {0, 1}


async def test_the_untrained_adapter_raises_no_alarm(rig):
    await rig.start()
    await rig.load("v1", effect=0.0)
    assert await rig.servers_of("v1") == {0, 1}
    assert not rig.events("barred", "warning")


@pytest.mark.parametrize("effect", [0.0, 1.0])
async def test_an_adapter_that_leaks_into_base_model_answers_raises_no_alarm(rig, effect):
    await rig.start()
    rig.replicas[0].leaks_into_base = 1.0
    await rig.load("v1", effect)
    assert [event["gap"] for event in rig.events("serving")] == [effect, effect]


async def test_a_witness_whose_adapter_leaks_in_a_shared_batch_is_asked_again(rig, monkeypatch):
    await rig.start()
    scores, witness = policy_check._scores, rig.replicas[0]

    async def leaking_while_the_adapter_runs(replica, model):
        if replica.index or model == "base":
            return await scores(replica, model)
        witness.leaks_into_base = 1.0
        await asyncio.sleep(0.2)
        witness.leaks_into_base = 0
        return await scores(replica, model)

    monkeypatch.setattr(policy_check, "_scores", leaking_while_the_adapter_runs)
    rig.replicas[1].ignores_adapters = True
    await rig.load("v1", 1.0)
    await eventually(lambda: rig.serving("v1") == {0})


async def test_rounding_over_the_floor_does_not_make_an_untrained_adapter_a_witness(rig):
    await rig.start()
    rig.replicas[0].rounding = 10 * policy_check.NOISE_FLOAT32  # unlike when it was idle
    await rig.load("v1", effect=0.0)
    assert await rig.servers_of("v1") == {0, 1}
    assert not rig.events("barred", "warning")


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("transport", ["bucket", "direct"])
async def test_a_trained_adapter_that_every_replica_ignores_fails_to_load(rig, count, transport):
    await rig.start(count, transport=transport)
    for replica in rig.replicas:
        replica.ignores_adapters = True
    assert (await rig.load("v1", strength=policy_check.MUST_SHOW / 2)).status == 200  # rounding may hide this one
    answer = await rig.load("v2", strength=policy_check.MUST_SHOW * 2)
    assert answer.status == 400 and answer.text.count("exactly as the base model") == count
    assert (await rig.rollout("v2")).status == 404


async def test_in_a_pause_it_is_the_resume_that_fails(rig):
    await rig.start(1, sync="pause")
    for name, status in [("v1", 200), ("v2", 400)]:
        await rig.post("/pause?mode=keep")
        await rig.load(name, strength=1)
        answer = await rig.post("/resume")
        assert answer.status == status and not rig.replicas[0].paused
        rig.replicas[0].ignores_adapters = True
    assert "Loading v2 failed" in answer.text and "exactly as the base model" in answer.text


async def test_a_small_effect_that_leaks_into_the_base_model_does_not_fail_a_load(rig):
    (replica,) = (await rig.start([FakeReplica(dtype="torch.bfloat16")])).replicas
    replica.leaks_into_base = effect = policy_check.NOISE_16_BIT / 2
    assert (await rig.load("v1", effect, strength=1)).status == 200
    assert not rig.events("barred")


async def test_a_replica_that_was_caught_does_not_serve_unchecked(rig):
    await rig.start()
    rig.replicas[1].ignores_adapters = True
    await rig.load("v1")
    rig.gateways[1].faults = [Fault("status", "/v1/completions", times=6, status=400)]
    await rig.load("v2")
    assert rig.serving("v2") == {0}


async def test_a_check_that_cannot_run_does_not_stop_the_run(rig):
    await rig.start()
    rig.gateways[1].faults = [Fault("status", "/v1/completions", times=6, status=400)]
    await rig.load("v1")
    assert rig.serving("v1") == {0, 1}
    assert "unchecked" in rig.events("warning")[0]["message"]


@pytest.mark.parametrize(
    ("gaps", "verdicts"),
    [
        ((0, 0.5), {0: True}),
        ((0, 0.05), {}),  # the witness may be showing rounding alone
        ((0.02, 0.5), {0: False}),  # close to the base model, but not exactly it
        ((0.45, 0.5), {}),
        ((0,), {}),
    ],
)
def test_only_an_exact_match_against_a_clear_witness_is_sure(gaps, verdicts):
    probes = {index: Probe(gap, noise=0.08) for index, gap in enumerate(gaps)}
    assert {index: "exactly" in reason for index, reason in judge(probes).items()} == verdicts


async def test_a_cancellation_is_not_lost_when_a_probe_fails_at_that_moment():
    async def fails_as_it_is_cancelled():
        try:
            await asyncio.Event().wait()
        finally:
            raise OSError

    task = asyncio.create_task(all_of([fails_as_it_is_cancelled(), asyncio.Event().wait()]))
    await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
