"""What a user's own model gets on a CPU."""

import pytest

from lorakit.launch import load_recipe

SMOL = load_recipe("smol").model


@pytest.mark.parametrize(("max_tokens", "micro_batch"), [(24, 8), (64, 8), (100, 4), (256, 2), (400, 1)])
def test_longer_replies_get_smaller_micro_batches_and_the_same_step(max_tokens, micro_batch):
    recipe = load_recipe(model=SMOL, max_tokens=max_tokens)
    assert (recipe.micro_batch, recipe.micro_batch * recipe.accumulation) == (micro_batch, 16)


def test_a_preset_with_a_real_model_keeps_its_own_sizes():
    assert load_recipe("smol", model="other/model").max_tokens == 24
    assert load_recipe("run5", model="other/model").learning_rate == 4e-5
