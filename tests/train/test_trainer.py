"""The parts that are added to TRL's trainer, each without a run."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from trl.chat_template_utils import parse_response

from lorakit.errors import RunError
from lorakit.launch import load_recipe
from lorakit.local import toy
from lorakit.runfolder import read_rows
from lorakit.task.evaluate import load_policy, sample_tries
from lorakit.task.layers import adaptable_layers
from lorakit.task.replies import reply_text
from lorakit.train import compat
from lorakit.train.guards import NoSignal
from lorakit.train.samples import Label, Origin, TrainedSamples
from lorakit.train.targets import outside_text_model
from lorakit.train.trainer import lora_config

STOPS = (258, 257)
TOKENIZER = compat.plain_responses(AutoTokenizer.from_pretrained(toy.MODEL), STOPS)
PROMPT = TOKENIZER.apply_chat_template(
    [{"role": "user", "content": "?"}], add_generation_prompt=True, return_dict=False
)


@given(st.text(min_size=1), st.sampled_from([[], [257], [258]]))
def test_a_reward_sees_the_same_text_in_training_as_elsewhere(text, ending):
    ids = TOKENIZER.encode(text) + ending
    assert parse_response(TOKENIZER, ids, prefix=PROMPT)["content"] == reply_text(TOKENIZER, ids, STOPS) == text.strip()


def test_sampling_in_process_ends_at_every_stop_token():
    policy, tokenizer = load_policy(toy.MODEL)
    policy.generation_config.eos_token_id = tokenizer.encode(",")
    ((one,),) = sample_tries(policy, tokenizer, read_rows(toy.HELD_OUT)[:1], temperature=0)
    assert (one.completion, one.finish_reason) == ("7+7=14", "stop")


def test_only_the_text_model_is_adapted(tmp_path):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=shape | {"num_key_value_heads": 1}, vision_config=shape)
    config.architectures = ["Gemma3ForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    for targets, count in (("all-linear", 7), ("q_proj", 1)):
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(config)
            model = get_peft_model(model, lora_config(load_recipe(model=tmp_path, target_modules=targets)))
        adapted = [name for name, weight in model.named_parameters() if weight.requires_grad]
        assert len(adapted) == 2 * count and all(".language_model." in name for name in adapted)
    assert len(adaptable_layers(str(tmp_path))) == 7 and outside_text_model(load_recipe()) is None


def sample(group, tokens=5, forked=False):
    row = {"group": group, "reward": 1.0, "rewards": {}, "reward_std": 0.0, "advantage": 0.0, "tokens": tokens}
    label = Label(Origin(0, 1), None if forked else row | {"finish_reason": "stop"})
    return {"input_ids": [0] * tokens, "completion_mask": [1] * tokens, "metrics": label}


def test_a_rollout_counts_once_in_the_step_that_trains_it_and_a_kept_group_stays_whole(tmp_path):
    samples = TrainedSamples(tmp_path / "rollouts", keep=1)
    samples.collated([sample(0, 2), sample(0, 4), sample(0, 100, forked=True)])
    samples.collated([sample(0, 9), sample(3, 9), sample(1, 9)])  # ahead of its step
    samples.trained()
    first = samples.end_step(1, version=1)
    samples.trained()
    second = samples.end_step(2, version=1)
    assert (first["count/rollouts"], first["completions/mean_length"], first["batch/groups_per_step"]) == (2, 3, 1)
    assert (second["count/rollouts"], second["completions/mean_length"], second["batch/groups_per_step"]) == (3, 9, 2)
    assert [(row["step"], row["group"]) for row in read_rows(tmp_path / "rollouts")] == [(1, 0), (1, 0), (2, 0), (2, 1)]


def log_steps(shares, max_steps, row=None, earlier=()):
    """Steps of four groups, each with this share of rollouts that have no advantage."""
    row = (row or {"reward": 0}) | {"loss": 0, "batch/groups_per_step": 4}
    history = [row | {"batch/equal_reward_frac": share} for share in earlier]
    for share in shares:
        history.append(row | {"batch/equal_reward_frac": share})
        state = SimpleNamespace(max_steps=max_steps, global_step=len(history), log_history=history)
        NoSignal().on_log(SimpleNamespace(max_completion_length=8), state, None)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"reward": 0, "completions/clipped_ratio": 1}, "cut off at max_tokens=8"),
        ({"reward": None}, "returns None"),
        ({"reward": 1, "completions/clipped_ratio": 0}, "too hard or too easy"),
    ],
)
def test_a_run_fails_with_the_likely_cause_once_its_first_64_groups_had_no_signal(row, cause):
    log_steps([1] * 15, 60, row)
    with pytest.raises(RunError, match=f"first 64 groups .* cannot learn.*{cause}"):
        log_steps([1], 60, row, earlier=[1] * 15)


def test_a_shorter_run_with_no_signal_ends_by_saying_so(caplog):
    log_steps([1] * 3, 3)
    (record,) = caplog.records
    assert record.message.startswith("Nothing was learned: in each of the 12 groups")


def test_a_run_that_had_a_signal_once_is_warned_and_never_stopped(caplog):
    log_steps([1] * 7 + [0.75] + [1] * 52, 60)
    (record,) = caplog.records
    assert record.message.startswith("For 8 steps every group has had equal rewards")
