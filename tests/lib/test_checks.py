import pytest

from harness.replica import FakeReplica
from harness.rig import eventually
from lorasync.sync import Expected, lora_rank_limit, slots_needed


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"model": "other"}, "serves the model other, not base"),
        ({"max_loras": 5}, "--max-loras 5, and the trainer needs 6"),
        ({"max_lora_rank": 1}, "--max-lora-rank 1, and the trainer needs 8"),
        ({"logprobs_mode": "raw_logprobs"}, "--logprobs-mode raw_logprobs"),
        ({"max_model_len": 4095}, "--max-model-len 4095, and the trainer needs 4096"),
        ({"data_parallel_size": 2}, "--data-parallel-size"),
        ({"enable_lora": False}, "--enable-lora"),
        ({"dev_mode": False}, "VLLM_SERVER_DEV_MODE"),
    ],
)
async def test_a_wrong_replica_is_named(rig, settings, complaint):
    replicas = [FakeReplica(0, max_lora_rank=8), FakeReplica(1, **{"max_lora_rank": 8} | settings)]
    await rig.start(replicas, wait=False, expected=Expected("base", max_staleness=4, rank=4, context=4096))
    health = await rig.call("GET", "/health")
    assert health.status == 503 and complaint in health.text
    assert "replica 1" in health.text and "replica 0" not in health.text


async def test_with_nothing_expected_replicas_must_agree_on_the_model(rig):
    await rig.start([FakeReplica(0), FakeReplica(1, model="other")], wait=False)
    text = (await rig.call("GET", "/health")).text
    assert "serves other" in text and "serves base" in text


async def test_of_unequal_slots_the_trainer_sees_the_lower(rig):
    await rig.start([FakeReplica(0, max_loras=8), FakeReplica(1, max_loras=5)])
    assert (await rig.call("GET", "/server_info")).json["vllm_config"]["lora_config"]["max_loras"] == 5


async def test_a_shared_seed_is_a_warning(rig):
    await rig.start([FakeReplica(7), FakeReplica(7)])
    assert "--seed 7" in rig.events("warning")[0]["message"]
    assert (await rig.call("GET", "/health")).status == 200


async def test_no_spare_memory_for_adapters_is_a_warning(rig):
    await rig.start([FakeReplica(0), FakeReplica(1, max_cpu_loras=6)])
    (event,) = rig.events("warning")
    assert event["replica"] == 1 and "--max-cpu-loras 24" in event["message"]


async def test_a_replica_that_gives_no_slot_count_is_named_and_tried_again(rig):
    await rig.start([FakeReplica(0), FakeReplica(1, max_loras=None)], wait=False, expected=Expected(max_staleness=4))
    assert "max_loras is None" in rig.events("waiting")[0]["message"]
    rig.replicas[1].settings["max_loras"] = 6
    await eventually(lambda: len(rig.proxy.fleet.up) == 2)


def test_slots_and_rank_limits():
    assert slots_needed(4) == 6
    assert [lora_rank_limit(rank) for rank in (1, 2, 8, 9, 300, 512)] == [1, 8, 8, 16, 320, 512]
    with pytest.raises(ValueError, match="up to 512"):
        lora_rank_limit(513)
