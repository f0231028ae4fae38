"""A plain TRL script: python train.py PROBLEMS.jsonl OUTPUT_DIR SERVER STEPS"""

import sys
from pathlib import Path

from datasets import Dataset
from mykit.recipe import load_recipe
from mykit.train import background, compat
from peft import LoraConfig
from reward import score
from transformers import AutoTokenizer, set_seed
from trl.experimental.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer

if __name__ == "__main__":  # the rollout process imports this file again
    problems, output_dir, server, steps = sys.argv[1:]
    task = load_recipe(Path(__file__).with_name("task.toml"))  # kit: your settings
    compat.patch_trl()  # kit: only to run on a CPU
    tokenizer = AutoTokenizer.from_pretrained(task.model_source)
    compat.plain_responses(tokenizer)  # kit: for a chat template unknown to TRL
    set_seed(task.seed)
    trainer = AsyncGRPOTrainer(
        model=task.model_source,
        processing_class=tokenizer,
        train_dataset=Dataset.from_json(problems, cache_dir=f"{output_dir}/cache"),
        reward_funcs=score,
        peft_config=LoraConfig(
            r=task.rank, lora_alpha=task.alpha, target_modules="all-linear"
        ),
        args=AsyncGRPOConfig(
            output_dir=output_dir,  # the replicas must see this path
            vllm_server_base_url=server,  # the proxy
            max_steps=int(steps),
            learning_rate=task.learning_rate,
            max_completion_length=task.max_tokens,
            token_budget=0,
            per_device_train_batch_size=task.micro_batch,
            gradient_accumulation_steps=task.accumulation,
            max_inflight_tasks=task.in_flight,
            queue_maxsize=task.queue_size,
            weight_sync_steps=task.sync_every,
            max_staleness=task.max_staleness,
            use_cpu=True,
            bf16=False,
            report_to="none",
        ),
    )
    background.publish_in_background(trainer)  # kit: optional, from notebook 07
    trainer.train()
    trainer.save_model(f"{output_dir}/adapter")
    trainer.save_state()
