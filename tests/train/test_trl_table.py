"""A recipe's `[trl]` table."""

import dataclasses

import pytest
from trl.experimental.async_grpo import AsyncGRPOConfig

from lorakit import trl_fields
from lorakit.errors import InputError
from lorakit.launch import load_recipe, plan
from lorakit.launch.scoring import try_in_this_process
from lorakit.launch.task import load_task
from lorakit.recipe import parse_setting
from lorakit.train.config import grpo_config


def test_a_file_and_the_command_line_fill_one_table(tmp_path):
    (tmp_path / "a.toml").write_text("[trl]\nwarmup_steps = 5\nchat_template_kwargs = {a = 1}")
    settings = ["trl.epsilon_high=0.28", "trl.chat_template_kwargs.enable_thinking=false"]
    recipe = load_recipe(tmp_path / "a.toml", **dict(map(parse_setting, settings)))
    config = grpo_config(recipe, tmp_path, "http://localhost", gpu=False)
    assert (config.epsilon_high, config.chat_template_kwargs) == (0.28, {"a": 1, "enable_thinking": False})
    assert (config.warmup_steps, config.lr_scheduler_type) == (5, "constant_with_warmup")


@pytest.mark.parametrize("check", [load_task, plan])
@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("warmup_step = 5", "Did you mean 'warmup_steps'"),
        ("num_generations = 4", "use group_size"),
        ("fsdp = true", "the sync needs that"),
        ("hub_token = 'x'", "no token"),
        ("epsilon = 'wide'", "valid number"),
        ("lr_scheduler_type = 'cosin'", "cosine"),
        ("report_to = 'wandb'", "needs the package wandb"),
        ("top_p = 2", "must be from"),
        ("steps = 3", "Move it above"),
    ],
)
def test_a_field_that_would_not_work_is_refused_with_the_reason(tmp_path, check, table, complaint):
    (tmp_path / "a.toml").write_text(f"[trl]\n{table}")
    with pytest.raises(InputError, match=complaint):
        check(load_recipe(tmp_path / "a.toml"))


def test_the_fields_that_the_kit_names_are_trls():
    fields = {field.name for field in dataclasses.fields(AsyncGRPOConfig)}
    assert {*trl_fields.OWNED, *trl_fields.OWNED_IN_EFFECT, *trl_fields.SAMPLING} - fields == set()


def test_sampling_outside_training_follows_the_table():
    recipe = load_recipe(trl={"top_k": 1}, temperature=2)
    task = load_task(recipe)
    (tries,) = try_in_this_process(recipe, task._replace(problems=task.problems[:1]), recipe.model_source, None, 8)
    assert len({one.completion for one in tries}) == 1
