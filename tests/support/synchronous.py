"""TRL's synchronous GRPOTrainer with the laptop preset's task, adapter and batch: synchronous.py OUT STEPS SEED."""

import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from lorakit.local import toy
from lorakit.runfolder import read_rows
from lorakit.task.reward import BoxedReward


class Announce(TrainerCallback):
    """Prints a step as `lorasync run` does."""

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            print(f"step {state.global_step}/{state.max_steps}  reward {logs['reward']:.2f}", flush=True)


def boxed(**columns):
    return BoxedReward(48)(**columns)


out, steps, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
batch = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 48}
optimiser = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "max_steps": steps}
plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "disable_tqdm": True}
set_seed(seed)
trainer = GRPOTrainer(
    model=str(toy.MODEL),
    args=GRPOConfig(out, seed=seed, logging_steps=1, save_steps=5, **batch, **optimiser, **plain),
    reward_funcs=boxed,
    train_dataset=Dataset.from_list(read_rows(toy.TRAIN)),
    peft_config=LoraConfig(r=1, lora_alpha=2, target_modules="all-linear"),
    callbacks=[Announce()],
)
trainer.remove_callback(PrinterCallback)
trainer.train()
