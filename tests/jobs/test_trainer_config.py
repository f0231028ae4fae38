"""What can be checked of the GPU trainer without a GPU."""

import json
import os

import pytest
from accelerate import FullyShardedDataParallelPlugin
from accelerate.commands import launch
from accelerate.utils.launch import prepare_multi_gpu_env
from peft import get_peft_model
from trl.experimental.async_grpo import async_grpo_trainer
from trl.experimental.async_grpo.async_grpo_trainer import select_adapter_sync

from lorakit.launch import load_recipe, plan
from lorakit.launch.jobs.specs import accelerate_config
from lorakit.local import toy
from lorakit.presets import PRESETS
from lorakit.task.evaluate import load_policy
from lorakit.train.compat import patch_trl
from lorakit.train.config import grpo_config
from lorakit.train.trainer import lora_config

ON_JOBS = [name for name in PRESETS if PRESETS[name].get("backend") == "jobs"]


@pytest.mark.parametrize("preset", ON_JOBS)
def test_trl_accepts_the_preset_and_keeps_adapter_only_sync(preset, tmp_path):
    recipe = load_recipe(preset)
    args = grpo_config(recipe, tmp_path, "http://127.0.0.1:1", gpu=False)
    assert (args.gradient_checkpointing, args.token_budget) == (recipe.gradient_checkpointing, recipe.token_budget)
    assert (args.dtype, args.lr_scheduler_type, args.top_p, args.weight_decay) == ("float32", "constant", 1.0, 0)
    command = plan(recipe)["jobs"][1]["command"]
    limits = {
        key: int(command[command.index("--" + key.replace("_", "-")) + 1]) for key in ("max_loras", "max_lora_rank")
    }
    server = {"lora_config": limits, "parallel_config": {"data_parallel_size": 1}}
    on_the_toy = recipe.model_copy(update={"model": "toy"})
    assert select_adapter_sync(server, get_peft_model(load_policy(toy.MODEL)[0], lora_config(on_the_toy)), args)


@pytest.mark.parametrize("preset", ["run1", "run5"])
def test_accelerate_reads_the_configuration_as_fsdp2(preset, tmp_path, monkeypatch):
    recipe = load_recipe(preset)
    (tmp_path / "a.json").write_text(json.dumps(accelerate_config(recipe)))
    args = launch.launch_command_parser().parse_args(["--config_file", str(tmp_path / "a.json"), "--module", "x"])
    args = launch._validate_launch_command(args)[0]
    monkeypatch.setattr(os, "environ", prepare_multi_gpu_env(args))
    plugin = FullyShardedDataParallelPlugin()
    assert (os.environ["ACCELERATE_USE_FSDP"], args.num_processes, plugin.fsdp_version) == ("true", 2, 2)
    assert (plugin.state_dict_type.name, plugin.reshard_after_forward) == ("SHARDED_STATE_DICT", preset == "run1")


def test_the_head_can_be_untied_for_fsdp2():
    patch_trl(untie_head=True)
    model = async_grpo_trainer.create_model_from_path(str(toy.MODEL), device_map=None)
    head, embeddings = model.lm_head.weight, model.get_input_embeddings().weight
    model.tie_weights()  # accelerate calls this
    assert model.lm_head.weight is head and head.equal(embeddings) and head.data_ptr() != embeddings.data_ptr()
