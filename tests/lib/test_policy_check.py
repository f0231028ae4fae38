import asyncio

import pytest

from harness.gateway import Fault
from harness.replica import FakeReplica
from harness.rig import eventually
from lorasync.proxy import forward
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

    async def in_another_batch(replica, model, timeout_s):
        error = next(errors) if replica.index and model != "base" else 0
        return [[value + error for value in row] for row in await scores(replica, model, timeout_s)]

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


async def test_a_replica_that_was_caught_needs_no_new_witness_until_it_mends(rig, monkeypatch):
    await rig.start()
    rig.replicas[1].ignores_adapters = True
    await rig.load("v1")
    monkeypatch.setattr(policy_check, "PROMPTLY_S", 0.05)
    rig.gateways[0].faults = [Fault("hang", "/v1/completions")]
    load = asyncio.create_task(rig.load("v2"))
    await eventually(lambda: len(rig.events("barred")) == 2)
    rig.gateways[0].faults = []
    await load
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

    async def leaking_while_the_adapter_runs(replica, model, timeout_s):
        if replica.index or model == "base":
            return await scores(replica, model, timeout_s)
        witness.leaks_into_base = 1.0
        await asyncio.sleep(0.2)
        witness.leaks_into_base = 0
        return await scores(replica, model, timeout_s)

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


async def test_a_pause_that_ended_early_hides_no_failure_and_no_rollout_waits_in_vain(rig, monkeypatch):
    monkeypatch.setattr(forward, "WAIT_FOR_A_COPY_S", 3600)
    await rig.start(1, sync="pause")
    rig.replicas[0].ignores_adapters = True
    await rig.post("/pause?mode=keep")
    await rig.load("v1", strength=1)
    await rig.proxy.sync.pause.resume()  # as when the trainer is silent for too long
    rollout = await asyncio.wait_for(rig.rollout("v1"), 20)
    assert rollout.status == 503 and "exactly as the base model" in rollout.text
    assert (await rig.post("/resume")).status == 400


async def test_a_small_effect_that_leaks_into_the_base_model_does_not_fail_a_load(rig):
    (replica,) = (await rig.start([FakeReplica(dtype="torch.bfloat16")])).replicas
    replica.leaks_into_base = effect = policy_check.NOISE_16_BIT / 2
    assert (await rig.load("v1", effect, strength=1)).status == 200
    assert not rig.events("barred")


@pytest.mark.parametrize("kind", ["hang", "status"])
async def test_a_replica_gets_no_rollouts_until_it_has_answered_the_check(rig, kind):
    await rig.start(grace_s=0.05)
    rig.gateways[1].faults = [Fault(kind, "/v1/completions", status=400)]
    assert (await rig.load("v1")).status == 200
    await eventually(lambda: rig.proxy.broadcast.live["v1"].holders() == rig.proxy.fleet.replicas)
    object.__setattr__(rig.proxy.sync.settings, "grace_s", 3600)  # the next sync does not wait for it again
    assert (await rig.load("v2")).status == 200
    assert rig.serving("v1") == rig.serving("v2") == {0}
    assert [event["lacking"] for event in rig.events("published")] == [[1], [1]]
    rig.gateways[1].faults = []
    await eventually(lambda: rig.serving("v1") == rig.serving("v2") == {0, 1})


async def sync_once(rig):
    """As TRL does. Gives the first answer that is an error, or else the last."""
    await rig.post("/pause?mode=keep")
    answers = [await rig.load("v1", strength=1), await rig.post("/resume")]
    return max(answers, key=lambda answer: answer.status)


@pytest.mark.parametrize("sync", ["overlap", "pause"])
@pytest.mark.parametrize("ignores_adapters", [False, True])
async def test_a_slow_replica_is_waited_for_and_keeps_its_place_in_the_queue(rig, monkeypatch, sync, ignores_adapters):
    (replica,) = (await rig.start(1, sync=sync, grace_s=0.01, load_timeout_s=300)).replicas
    monkeypatch.setattr(policy_check, "PROMPTLY_S", 0.01)
    replica.ignores_adapters, asked_before = ignores_adapters, len(replica.posts("/v1/completions"))
    rig.gateways[0].faults = [Fault("hang", "/v1/completions", times=6)]
    syncing = asyncio.create_task(sync_once(rig))
    await eventually(lambda: rig.gateways[0].faults[0].times == 0)
    assert not (await asyncio.wait([syncing], timeout=0.2))[0] and not rig.serving("v1")
    rig.gateways[0].faults = []
    assert (await syncing).status == (400 if ignores_adapters else 200)
    assert len(replica.posts("/v1/completions")) == asked_before + 6
    assert ignores_adapters or not [event for event in rig.proxy.records.events if "message" in event]


@pytest.mark.parametrize("sync", ["overlap", "pause"])
async def test_a_check_that_is_never_answered_fails_the_sync_with_that_cause(rig, sync):
    await rig.start(1, sync=sync, load_timeout_s=1.5)
    rig.gateways[0].faults = [Fault("hang", "/v1/completions")]
    answer = await sync_once(rig)
    assert answer.status == 504 and "policy check" in answer.text
    assert not rig.events("serving") and (await rig.rollout("v1")).status == 404


async def test_a_replica_that_cannot_be_checked_is_refused_with_the_cure(rig):
    await rig.start([FakeReplica(max_logprobs=1)], wait=False)
    answer = await rig.call("GET", "/health")
    assert answer.status == 503 and "--max-logprobs 5" in answer.text
    await rig.new_proxy(check_policy=False)
    assert (await rig.load("v1")).status == (await rig.rollout("v1")).status == 200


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
