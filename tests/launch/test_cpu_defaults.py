"""What a user's own model gets on a CPU."""

import pytest

from lorakit.launch import load_recipe
from lorakit.launch.prepare import _as_begun, check_same_run
from lorakit.runfolder import seal, write_json

SMOL = load_recipe("smol").model
BEFORE = {"learning_rate": 2e-4, "group_size": 4, "micro_batch": 1, "in_flight": 8, "queue_size": 8}


@pytest.mark.parametrize(("max_tokens", "micro_batch"), [(24, 8), (64, 8), (100, 4), (256, 2), (400, 1)])
def test_longer_replies_get_smaller_micro_batches_and_the_same_step(max_tokens, micro_batch):
    recipe = load_recipe(model=SMOL, max_tokens=max_tokens)
    assert (recipe.micro_batch, recipe.micro_batch * recipe.accumulation) == (micro_batch, 16)


def test_a_preset_with_a_real_model_keeps_its_own_sizes():
    assert load_recipe("smol", model="other/model").max_tokens == 24
    assert load_recipe("run5", model="other/model").learning_rate == 4e-5


def test_a_run_begun_with_the_last_releases_defaults_resumes_with_them(tmp_path):
    stored = BEFORE | {"model": SMOL, "max_tokens": 128, "context": 512}
    write_json(tmp_path / "run.json", {"format": 1, "recipe": stored})
    seal(tmp_path / "checkpoint-50")
    recipe = _as_begun(load_recipe(model=SMOL, max_tokens=128, steps=100), tmp_path, print)
    check_same_run(recipe, tmp_path)
    assert (recipe.steps, recipe.learning_rate, recipe.accumulation, recipe.sync) == (100, 2e-4, 8, "overlap")
    assert _as_begun(load_recipe(model=SMOL, learning_rate=0.5), tmp_path, print).learning_rate == 0.5
