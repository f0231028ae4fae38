"""A plain TRL script: python my_script.py SERVER OUTPUT_DIR STEPS"""

import sys

from datasets import Dataset
from mysync.background import publish_in_background
from peft import LoraConfig
from transformers import AutoTokenizer
from trl.experimental.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer

from lorakit.local import toy
from lorakit.train import compat


def boxed(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [float(f"{{{gold}}}" in reply[-1]["content"]) for reply, gold in pairs]


if __name__ == "__main__":  # the rollout process imports this file again
    server, output_dir, steps = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(toy.MODEL)
    compat.patch_trl()  # only to run on a CPU
    compat.plain_responses(tokenizer)  # only since TRL does not know the toy
    trainer = AsyncGRPOTrainer(
        model=str(toy.MODEL),
        processing_class=tokenizer,
        train_dataset=Dataset.from_json(str(toy.TRAIN), cache_dir=output_dir),
        reward_funcs=boxed,
        peft_config=LoraConfig(r=1, lora_alpha=2, target_modules="all-linear"),
        args=AsyncGRPOConfig(
            output_dir=output_dir,  # the replicas must see this path
            vllm_server_base_url=server,  # lib: the proxy
            max_steps=int(steps),
            learning_rate=0.003,
            max_completion_length=48,
            token_budget=0,
            per_device_train_batch_size=16,
            max_inflight_tasks=32,
            queue_maxsize=16,
            weight_sync_steps=1,
            use_cpu=True,
            bf16=False,
            report_to="none",
        ),
    )
    publish_in_background(trainer)  # lib: optional, from notebook 07
    trainer.train()
    trainer.save_model(f"{output_dir}/adapter")
    trainer.save_state()
