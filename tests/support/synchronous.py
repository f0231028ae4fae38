"""TRL's synchronous GRPOTrainer on a prepared run folder's task, adapter and batch: synchronous.py OUT.

With `--our-kernels` after OUT, its layers and its head get the kit's faster products.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from lorakit.products import use_onednn_to_generate
from lorakit.runfolder import PROBLEMS, RunFolder, read_rows
from lorakit.task.brief import brief
from lorakit.task.replies import load_tokenizer
from lorakit.task.reward import BoxedReward
from lorakit.train.cpu_step import speed_up_layers


class Announce(TrainerCallback):
    """Prints a step as `lorasync run` does."""

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            print(f"step {state.global_step}/{state.max_steps}  reward {logs['reward']:.2f}", flush=True)


def plain_function(recipe):
    """The recipe's one reward, to be called in this process as TRL calls any."""
    (source,) = recipe.rewards
    if source == "boxed":
        return BoxedReward(recipe.max_tokens, load_tokenizer(recipe.model_source)[1])
    if source == "brief":
        return brief
    file, _, name = source.rpartition(":")
    return runpy.run_path(file)[name]


def give_our_kernels(model):
    """The trainer's for a pass with gradients, and the engine's packed weights for generating."""
    speed_up_layers(model)
    to_train = {layer: layer.forward for layer in model.modules() if type(layer) is torch.nn.Linear}
    use_onednn_to_generate(model)
    for layer, with_gradients in to_train.items():
        layer.forward = partial(either, with_gradients, layer.forward)


def either(with_gradients, without, rows):
    return with_gradients(rows) if torch.is_grad_enabled() else without(rows)


out = Path(sys.argv[1])
recipe = RunFolder(out).recipe
batch = {"per_device_train_batch_size": recipe.micro_batch * recipe.accumulation, "num_generations": recipe.group_size}
batch |= {"max_completion_length": recipe.max_tokens, "shuffle_dataset": False}  # the problems come in our order
optimiser = recipe.model_dump(include={"learning_rate", "adam_beta2", "seed"}) | {"lr_scheduler_type": "constant"}
plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "disable_tqdm": True}
steps = {"max_steps": recipe.steps, "logging_steps": 1, "save_steps": recipe.checkpoint_every}
set_seed(recipe.seed)
trainer = GRPOTrainer(
    model=recipe.model_source,
    args=GRPOConfig(str(out), **batch, **optimiser, **plain, **steps),
    reward_funcs=plain_function(recipe),
    train_dataset=Dataset.from_list(read_rows(out / PROBLEMS)),
    peft_config=LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules="all-linear"),
    callbacks=[Announce()],
)
if "--our-kernels" in sys.argv:
    give_our_kernels(trainer.model)
trainer.remove_callback(PrinterCallback)
trainer.train()
