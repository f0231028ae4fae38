"""The first step stops a run whose trainer and sampler disagree, and no healthy one. Real vLLM has its own tests."""

import json

import pytest

from lorakit.errors import RunError
from lorakit.launch import load_recipe
from lorakit.runfolder import checkpoints
from support import one_process

SMALL = {"steps": 1, "group_size": 4, "accumulation": 1, "lookahead": 1, "max_tokens": 24}


def first_step(folder, *, engine=None, serves_the_adapter=True, **settings):
    recipe = load_recipe(**SMALL | settings)
    trainer, loop = one_process.build(recipe, folder)
    for name, weight in trainer.model.named_parameters():
        if "lora_B" in name:
            weight.data *= 5  # as after some training
    adapter = one_process.save_adapter(trainer, folder / "v1") if serves_the_adapter else None
    (row,) = one_process.train(trainer, loop, one_process.engine_as_replica(recipe, adapter, **engine or {}))
    return row


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.05, "share_prompts": True, "skip_zero_advantages": True},
        {"temperature": 2, "trl": {"top_p": 0.5}},
        {"temperature": 2, "trl": {"top_k": 2}},
        {"temperature": 2, "trl": {"min_p": 0.3}},
    ],
    ids=str,
)
def test_in_float32_the_gap_is_far_below_the_limit_however_the_user_samples(tmp_path, settings):
    row = first_step(tmp_path, **settings)
    assert row["first_step/gap"] < row["first_step/limit"] / 100
    assert row["shift/replica_0"] > 0.1 or "trl" not in settings, "the truncation must have an effect"


@pytest.mark.parametrize("temperature", [1, 0.2])
def test_a_sampler_in_bfloat16_is_within_its_limit(tmp_path, temperature):
    row = first_step(tmp_path, engine={"dtype": "bfloat16"}, temperature=temperature, replica_urls="http://127.0.0.1:1")
    assert 0 < row["first_step/gap"] < row["first_step/limit"] / 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"serves_the_adapter": False}, "or with another adapter"),
        ({"serves_the_adapter": False, "trl": {"top_k": 5}}, "or with another adapter"),
        (
            {"engine": {"logprobs_mode": "raw_logprobs"}, "temperature": 2, "replica_urls": "http://127.0.0.1:1"},
            "--logprobs-mode processed_logprobs",
        ),
    ],
    ids=["base model", "base model, truncated", "raw logprobs"],
)
def test_a_sampler_with_other_probabilities_stops_the_run_before_its_first_update(tmp_path, fault, cause):
    with pytest.raises(RunError, match=f"different probabilities.*{cause}"):
        first_step(tmp_path, **fault)
    assert not checkpoints(tmp_path)


def test_a_checkpoint_resumes_after_the_last_group_trained_even_if_one_before_it_was_dropped(tmp_path):
    recipe = load_recipe(**SMALL | {"accumulation": 2, "lookahead": 0, "max_tokens": 2})
    trainer, loop = one_process.build(recipe, tmp_path)
    replica = one_process.engine_as_replica(recipe, one_process.save_adapter(trainer, tmp_path / "v1"))
    one_process.train(trainer, loop, replica, groups=[0, 2, 3, 4])
    state = json.loads((tmp_path / "checkpoint-1/rollout_state.json").read_text())
    assert state == {"prompt_index": 3, "model_version": 1}  # group 3 was read ahead, and not trained on
