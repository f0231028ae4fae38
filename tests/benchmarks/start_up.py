"""Seconds from the command to the first optimiser step: `lorasync run laptop` beside TRL's synchronous trainer."""

import subprocess
import sys
import tempfile
import time
from statistics import median

ROUNDS = 5


def synchronous(out):
    """An ordinary GRPOTrainer script, with the laptop preset's task, adapter and batch."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from lorasync.local import toy
    from lorasync.runfolder import read_rows
    from lorasync.task.reward import BoxedReward

    class Announce(TrainerCallback):
        def on_step_end(self, *_, **__):
            print("step 1/1", flush=True)

    def boxed(**columns):
        return BoxedReward(48)(**columns)

    sizes = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 48, "max_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    GRPOTrainer(
        model=str(toy.MODEL),
        args=GRPOConfig(out, learning_rate=3e-3, **sizes, **plain),
        reward_funcs=boxed,
        train_dataset=Dataset.from_list(read_rows(toy.TRAIN)),
        peft_config=LoraConfig(r=1, lora_alpha=2, target_modules="all-linear"),
        callbacks=[Announce()],
    ).train()


def first_step_s(*arguments):
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        with subprocess.Popen([sys.executable, *arguments, out], stdout=subprocess.PIPE, text=True) as command:
            next(line for line in command.stdout if line.startswith("step"))
            seconds = time.monotonic() - started
            command.terminate()
    return round(seconds, 2)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(synchronous(sys.argv[1]))
    from support.results import save

    commands = {"synchronous": [__file__], "laptop": ["-m", "lorasync", "run", "laptop", "--out"]}
    rounds = [{name: first_step_s(*command) for name, command in commands.items()} for _ in range(ROUNDS)]
    medians = {name: median(each[name] for each in rounds) for name in commands}
    print(rounds, medians)
    save("start-up", {"median_s": medians, "rounds": rounds})
