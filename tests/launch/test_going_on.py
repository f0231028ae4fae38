"""Raising `steps`, and `init_adapter`, as far as they go before anything starts."""

import shutil

import pytest

from lorakit.errors import InputError
from lorakit.launch import load_recipe
from lorakit.launch.prepare import prepare
from lorakit.recipe import Recipe, changed
from lorakit.runfolder import RunFolder, read_run, seal
from support import ROOT

STORED = ROOT / "tests/stored/format-1-whole"


def test_a_finished_run_of_format_1_takes_more_steps_and_never_fewer(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "run")
    recipe = Recipe(**read_run(out)["recipe"])
    with pytest.raises(InputError, match="has trained 4 steps"):
        prepare(changed(recipe, {"steps": 3}), out)
    prepare(changed(recipe, {"steps": 9}), out)
    assert not RunFolder(out).is_finished
    prepare(recipe, out)
    assert RunFolder(out).is_finished
    shutil.rmtree(out / "checkpoint-4")
    with pytest.raises(InputError, match=r"has lost checkpoint-4.*init_adapter"):
        prepare(changed(recipe, {"steps": 9}), out)


@pytest.mark.parametrize("table", [{"lr_scheduler_type": "cosine"}, {"warmup_steps": 0.1}])
def test_a_schedule_that_was_made_for_the_old_length_cannot_be_stretched(tmp_path, table):
    prepare(load_recipe(trl=table), tmp_path)
    seal(tmp_path / "checkpoint-50")
    with pytest.raises(InputError, match=r"a schedule made for 60 steps.*init_adapter"):
        prepare(load_recipe(trl=table, steps=90), tmp_path)


@pytest.mark.parametrize("part", ["", "final-adapter", "checkpoint-2"])
def test_a_run_an_adapter_or_a_checkpoint_can_be_started_from(tmp_path, part):
    prepare(load_recipe(init_adapter=STORED / part), tmp_path)
    source = STORED / (part or "final-adapter") / "adapter_model.safetensors"
    assert (tmp_path / "init-adapter" / source.name).read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"init_adapter": STORED, "rank": 2}, "needs rank=1 and alpha=2"),
        ({"init_adapter": STORED, "target_modules": "q_proj"}, "call for nothing"),
        ({"init_adapter": STORED / "logs"}, "with adapter_config.json"),
        ({"model": STORED / "final-adapter"}, "Give it as init_adapter"),
        ({"model": STORED}, "Give it as init_adapter"),
    ],
)
def test_an_adapter_that_does_not_suit_is_refused(tmp_path, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        prepare(load_recipe(**settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()
