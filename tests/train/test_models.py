"""A quick sample of tests/benchmarks/models.py, and how the check refuses and remembers."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from lorakit import toys
from lorakit.errors import InputError, RunError
from lorakit.launch import load_recipe, model_check
from lorakit.train import model as loading
from support import ROOT
from support.model_types import CAUSAL, config_of, fault_in, save_miniature


@pytest.mark.parametrize(
    "model_type", ["granite", "hyperclovax", "qwen3_moe", "deepseek_v3", "gpt2", "gemma2", "gpt_oss"]
)
def test_a_model_that_trl_alone_would_get_wrong_passes(model_type):
    assert fault_in(config_of(model_type)) is None


@pytest.mark.parametrize("toy", ["toy", "toy-tools"])
def test_the_toys_pass_since_no_run_measures_them(toy):
    assert fault_in(AutoConfig.from_pretrained(load_recipe(model=toy).model_source), model=toy) is None


@pytest.mark.parametrize("mend", ["_declare_logit_scale", "_switch_off_noise"])
def test_the_trial_finds_what_is_left_unmended(mend, monkeypatch):
    monkeypatch.setattr(loading, mend, lambda config: None)
    fault = fault_in(config_of("granite"), share_prompts=False)
    assert fault["part"] == "trainer" and "log-probabilities are off" in fault["text"]


def test_an_adapter_on_a_late_layer_is_tried_although_the_miniature_has_few():
    assert fault_in(config_of("gpt2"), target_modules="h.11.mlp.c_fc", engine="vllm") is None


def test_a_model_that_only_the_engine_gets_wrong_is_sent_to_vllm():
    config = config_of("gpt_neox_japanese")
    assert "needs engine=vllm" in model_check.refusal(load_recipe(), config, **fault_in(config))
    assert fault_in(config, engine="vllm") is None


@pytest.fixture
def trials(tmp_path, monkeypatch):
    """Those that were started. Nothing is remembered from earlier tests."""
    started, run_trial = [], model_check._run_trial
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(model_check, "_run_trial", lambda trial: started.append(trial) or run_trial(trial))
    return started


@pytest.mark.slow
def test_a_model_whose_state_leaks_between_packed_samples_is_refused_with_the_cause(tmp_path, trials):
    recipe = load_recipe(model=save_miniature(config_of("lfm2"), tmp_path / "model"), share_prompts=False)
    with pytest.raises(InputError, match=r"off by up to .* samples that TRL packs into a row\. It has conv layers"):
        model_check.checked_tokenizer(recipe)
    assert len(trials) == 1 and not list(tmp_path.glob("cache/**/models-measured/*/*"))


def copy_of_the_toy(folder, **changes):
    shutil.copytree(toys.MODEL, folder, dirs_exist_ok=True)
    if changes:
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def test_a_pass_is_remembered_until_something_that_matters_changes(tmp_path, trials, monkeypatch):
    monkeypatch.setattr(model_check, "_run_trial", trials.append)

    def trials_after(config, **settings):
        model_check.checked_tokenizer(load_recipe(model=copy_of_the_toy(tmp_path / "model", **config), **settings))
        return len(trials)

    assert trials_after({}) == 0
    assert trials_after({"attention_dropout": 0.1}) == 1
    assert trials_after({"attention_dropout": 0.1}, steps=3, learning_rate=0.1, context=300) == 1
    assert trials_after({"attention_dropout": 0.1}, share_prompts=False) == 2
    assert trials_after({"attention_dropout": 0.2}) == 3


def test_a_quantised_model_and_one_with_no_chat_template_are_refused_with_the_cure(tmp_path):
    four_bits = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(InputError, match=r"is quantised.*the model that it was made from"):
        model_check.checked_tokenizer(load_recipe(model=copy_of_the_toy(tmp_path / "a", quantization_config=four_bits)))

    base = copy_of_the_toy(tmp_path / "b")
    template = (base / "chat_template.jinja").rename(tmp_path / "template")
    with pytest.raises(InputError, match=r"no chat template.*-Instruct.*chat_template\.jinja"):
        model_check.checked_tokenizer(load_recipe(model=base))
    template.rename(base / "chat_template.jinja")
    model_check.checked_tokenizer(load_recipe(model=base))


def test_a_model_that_lacks_a_weight_is_not_trained_with_a_random_one(tmp_path):
    file = copy_of_the_toy(tmp_path) / "model.safetensors"
    save_file({name: weight for name, weight in load_file(file).items() if "1.mlp.up_proj" not in name}, file)
    with pytest.raises(RunError, match=r"lack 1 of the weights .* model\.layers\.1\.mlp\.up_proj"):
        loading.load_model(str(tmp_path), attention="sdpa", device_map=None)


def test_the_stored_benchmark_covers_every_type_and_the_manual_has_its_counts():
    stored = json.loads((ROOT / "data/runs/models.json").read_text())
    assert stored["types"].keys() == CAUSAL.keys() and not stored["counts"]["failed_later"]
    in_the_manual = re.findall(r"^\| [^|]+ \| (\d+) \|$", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    assert list(map(int, in_the_manual)) == list(stored["counts"].values())
