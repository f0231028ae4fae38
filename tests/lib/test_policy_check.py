import asyncio

import pytest

from harness.gateway import Fault
from harness.rig import eventually
from lorasync.sync import policy_check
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
        error = next(errors) if replica.index and model == "v1" else 0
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
        if replica.index or model != "v1":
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


async def test_versions_that_never_have_an_effect_are_one_warning(rig):
    await rig.start()
    for version in range(8):
        await rig.load(f"v{version}", effect=0.0)
    assert len(rig.events("warning")) == 1 and not rig.events("barred")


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
    assert {index: verdict.sure for index, verdict in judge(probes).items()} == verdicts
