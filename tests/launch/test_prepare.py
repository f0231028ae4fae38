"""What `prepare` makes of an adapter to start from, a folder of data, and an attempt that is given up."""

import hashlib
import json

import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lorakit import runfolder
from lorakit.errors import InputError
from lorakit.launch import load_recipe
from lorakit.launch.init_adapter import adapter_files
from lorakit.launch.prepare import begin_attempt, prepare
from lorakit.local import toy
from lorakit.recipe import changed
from support import pretend


def adapted(**options):
    base = AutoModelForCausalLM.from_pretrained(toy.MODEL)
    return get_peft_model(base, LoraConfig(r=2, lora_alpha=2, target_modules=["q_proj"], **options))


@pytest.mark.parametrize(
    "start", [True, False, "gaussian", "orthogonal", "mica", "nora", "pissa", "pissa_niter_2", "OLoRA"]
)
def test_an_adapter_is_taken_only_if_it_leaves_its_base_model_as_it_was(tmp_path, start):
    policy = adapted(init_lora_weights=start)
    policy.save_pretrained(tmp_path)
    recipe = load_recipe(init_adapter=tmp_path, rank=2, target_modules="q_proj")
    if all(map(torch.equal, policy.unload().parameters(), adapted().unload().parameters())):
        assert len(adapter_files(recipe)) == 2
    else:
        with pytest.raises(InputError, match=f"init_lora_weights={start} rewrote"):
            adapter_files(recipe)


@pytest.mark.parametrize(
    "setting",
    [{"init_lora_weights": name} for name in ("corda", "astra", "loftq", "lora_ga")]
    + [{"kasa_config": {"beta": 1}}, {"alora_invocation_tokens": [1]}],
)
def test_so_are_those_that_need_data_to_make_or_compute_otherwise(tmp_path, setting):
    adapted().save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    runfolder.write_json(file, json.loads(file.read_text()) | setting)
    with pytest.raises(InputError, match=r"rewrote|not a plain LoRA"):
        adapter_files(load_recipe(init_adapter=tmp_path, rank=2, target_modules="q_proj"))


def test_a_converted_pissa_adapter_is_taken(tmp_path):
    policy = adapted(init_lora_weights="pissa")
    policy.peft_config["default"].init_lora_weights = True
    policy.save_pretrained(tmp_path / "start")
    policy.peft_config["default"].init_lora_weights = "pissa"
    policy.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    assert adapter_files(load_recipe(init_adapter=tmp_path / "plain", rank=4, alpha=4, target_modules="q_proj"))


def test_hidden_files_and_folders_are_no_change_to_the_data(tmp_path):
    folder, out = tmp_path / ".projects/set", tmp_path / "run"
    folder.mkdir(parents=True)
    pd.DataFrame({"prompt": ["Box 1."], "answer": "1"}).to_parquet(folder / "train.parquet")
    recipe = load_recipe(dataset=folder)
    run = prepare(recipe, out).about
    runfolder.append_rows(out / "metrics.jsonl", [{"step": 1}])
    for name in (".DS_Store", ".ipynb_checkpoints/notes-checkpoint.md"):
        runfolder.write_text(folder / name, "x")
    assert prepare(recipe, out).about == run

    as_release_0_2_had_it = hashlib.sha256(b"x" + (folder / "train.parquet").read_bytes()).hexdigest()
    for digest in (as_release_0_2_had_it, run["inputs"]["dataset"]):
        runfolder.write_json(out / "run.json", run | {"inputs": {"dataset": digest}})
        (folder / "notes.md").unlink(missing_ok=True)
        prepare(recipe, out)
        (folder / "notes.md").write_text("new")
        with pytest.raises(InputError, match="has changed"):
            prepare(recipe, out)


def test_asking_for_the_earlier_steps_again_leaves_nothing_of_the_abandoned_ones(tmp_path):
    def results():
        return {file: file.read_bytes() for file in [*tmp_path.glob("*.jsonl"), *tmp_path.glob("*-adapter/*")]}

    def killed_at_step_30(step):
        if step == 30:
            raise pretend.Killed
        return True

    recipe = load_recipe(steps=8)
    run = prepare(recipe, tmp_path)
    pretend.train(run)
    at_the_end = results()

    begin_attempt(prepare(changed(recipe, {"steps": 400}), tmp_path), print)
    with pytest.raises(pretend.Killed):
        pretend.train(run, killed_at_step_30)
    assert results() != at_the_end and not run.is_finished
    prepare(recipe, tmp_path)
    assert results() == at_the_end and run.is_finished and not (tmp_path / "ended-at-8").exists()


def test_a_rewind_drops_later_and_half_written_rollouts(tmp_path):
    (tmp_path / "rollouts.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"ste\n{"step": 3}\n{"step"')
    runfolder.RunFolder(tmp_path).rewind(2)
    assert (tmp_path / "rollouts.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n'


def test_a_best_adapter_that_the_user_has_edited_is_set_aside_when_a_better_one_comes(tmp_path):
    def edited_at_step_2(step):
        if step == 2:
            (tmp_path / "best-adapter/README.md").write_text("The mine.")  # the same size as the kit's
        return True

    pretend.train(prepare(load_recipe(steps=4), tmp_path), edited_at_step_2)
    assert [card.read_text() for card in tmp_path.glob("set-aside/*/best-adapter/README.md")] == ["The mine."]
