"""The trainer: an ordinary AsyncGRPOTrainer script. It knows of other machines only a folder and a URL."""

import argparse
import logging
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, set_seed
from trl.experimental.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer

from .. import runfolder
from ..launch.recipe import Recipe
from . import compat
from .data import load_problems
from .recording import Recorder, rewind_metrics
from .reward import BoxedReward
from .user_reward import FileReward


def grpo_config(recipe: Recipe, out: Path, server: str) -> AsyncGRPOConfig:
    return AsyncGRPOConfig(
        output_dir=str(out),  # adapters are published under it, so the replicas must see it
        vllm_server_base_url=server,
        vllm_server_timeout=900,
        max_steps=recipe.steps,
        seed=recipe.seed,
        learning_rate=recipe.learning_rate,
        adam_beta2=recipe.adam_beta2,
        num_generations=recipe.group_size,
        temperature=recipe.temperature,
        max_completion_length=recipe.max_tokens,
        per_device_train_batch_size=recipe.micro_batch,
        gradient_accumulation_steps=recipe.accumulation,
        token_budget=recipe.token_budget,
        gradient_checkpointing=recipe.gradient_checkpointing,
        max_inflight_tasks=recipe.in_flight,
        queue_maxsize=recipe.queue_size,
        max_staleness=recipe.max_staleness,
        weight_sync_steps=recipe.sync_every,
        save_steps=recipe.checkpoint_every,
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
    )


def lora_config(recipe: Recipe) -> LoraConfig:
    targets = "all-linear" if recipe.target_modules == ["all-linear"] else recipe.target_modules
    return LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules=targets, task_type="CAUSAL_LM")


def train(out: Path, server: str) -> None:
    run = runfolder.read_run(out)
    recipe, attempt = Recipe(**run["recipe"]), len(run["attempts"])
    args, checkpoint = grpo_config(recipe, out, server), runfolder.last_checkpoint(out)
    if args.process_index == 0:
        rewind_metrics(out / runfolder.METRICS, checkpoint)

    compat.patch_trl()
    tokenizer = compat.plain_responses(AutoTokenizer.from_pretrained(recipe.model_source))
    own_reward = FileReward(str(out / runfolder.REWARD), recipe.reward.rpartition(":")[2])
    set_seed(recipe.seed)  # TRL draws the adapter before it seeds
    trainer = AsyncGRPOTrainer(
        model=recipe.model_source,
        args=args,
        peft_config=lora_config(recipe),
        train_dataset=Dataset.from_list(load_problems(out / runfolder.PROBLEMS)),
        reward_funcs=BoxedReward(recipe.max_tokens, tokenizer.eos_token_id) if recipe.reward == "boxed" else own_reward,
        processing_class=tokenizer,
        callbacks=[Recorder(out / runfolder.METRICS)],
    )
    trainer.remove_callback(PrinterCallback)
    if attempt > 1:  # a replica, or its mount, may still hold the last attempt's later versions
        compat.name_adapters(trainer, f"trl-policy-a{attempt}")
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    compat.save_adapter(trainer, str(out / runfolder.FINAL))
    if args.process_index == 0:
        runfolder.seal(out / runfolder.FINAL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a run folder that the launcher has prepared")
    parser.add_argument("--server", required=True, help="the proxy's URL")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("trl").setLevel(logging.INFO)
    train(**vars(parser.parse_args()))
