"""The parts that are added to TRL's trainer, each without a run."""

import json
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from trl.chat_template_utils import parse_response

from lorakit.launch import load_recipe
from lorakit.local import toy
from lorakit.runfolder import checkpoints, read_rows
from lorakit.task.evaluate import load_policy, sample_tries
from lorakit.task.layers import adaptable_layers
from lorakit.task.replies import reply_text
from lorakit.train import compat
from lorakit.train.guards import NoSignal
from lorakit.train.recording import Recorder
from lorakit.train.samples import rewind_rollouts
from lorakit.train.trainer import lora_config, not_adapted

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
            model = get_peft_model(model, lora_config(load_recipe(target_modules=targets), not_adapted(str(tmp_path))))
        adapted = [name for name, weight in model.named_parameters() if weight.requires_grad]
        assert len(adapted) == 2 * count and all(".language_model." in name for name in adapted)
    assert len(adaptable_layers(str(tmp_path))) == 7 and not_adapted(str(toy.MODEL)) is None


def test_a_checkpoint_resumes_after_the_last_group_trained_and_only_the_newest_are_kept(tmp_path):
    worker = SimpleNamespace(_loop_kwargs={"dataset_start_index": 100})
    recorder = Recorder(tmp_path / "m", SimpleNamespace(rollout_worker=worker, _trained_groups={0, 2, 3, 4}), keep=2)
    for step in (9, 10, 11):
        state = tmp_path / f"checkpoint-{step}/rollout_state.json"
        state.parent.mkdir()
        state.write_text('{"prompt_index": 101, "model_version": 3}')  # TRL's: group 1 was dropped as stale
        progress = SimpleNamespace(global_step=step, is_world_process_zero=True)
        recorder.on_save(SimpleNamespace(output_dir=tmp_path), progress, None, model=torch.nn.Identity())
    assert json.loads(state.read_text()) == {"prompt_index": 105, "model_version": 3}
    assert [path.name for path in checkpoints(tmp_path)] == ["checkpoint-10", "checkpoint-11"]
    assert not (tmp_path / "checkpoint-9").exists()


@pytest.mark.parametrize(("step", "left"), [(0, []), (1, [1, 1]), (5, [1, 1, 2])])
def test_rollouts_are_rewound_to_the_checkpoint_and_lose_a_half_line(tmp_path, step, left):
    (tmp_path / "r").write_text('{"step": 1}\n{"step": 1}\n{"step": 2}\n{"ste')
    rewind_rollouts(tmp_path / "r", step)
    assert (tmp_path / "r").read_text() == "".join(f'{{"step": {each}}}\n' for each in left)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"reward": 0, "completions/clipped_ratio": 1}, "cut off at max_tokens=8"),
        ({"reward": None}, "returns None"),
        ({"reward": 1, "completions/clipped_ratio": 0}, "too hard or too easy"),
    ],
)
def test_flat_rewards_get_one_warning_with_the_likely_cause(caplog, row, cause):
    guard, args = NoSignal(), SimpleNamespace(max_completion_length=8)
    for number, share in enumerate([1] * 7 + [0.75] + [1] * 20, 1):
        guard.on_log(args, SimpleNamespace(max_steps=60, log_history=[row | {"batch/equal_reward_frac": share}]), None)
        assert len(caplog.records) == (number >= 16)
    assert cause in caplog.text
