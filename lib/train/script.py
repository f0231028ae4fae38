"""The trainer: an ordinary AsyncGRPOTrainer script. It knows of other machines only a folder and a URL."""

import argparse
import logging
import os
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, set_seed
from trl.experimental.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer

from .. import runfolder
from ..recipe import Recipe
from ..task.reward import BoxedReward
from ..task.user_reward import FileReward
from . import compat
from .background import publish_in_background
from .fast_step import skip_zero_advantages, speed_up
from .recording import Recorder, rewind_metrics


def grpo_config(recipe: Recipe, out: Path, server: str, gpu: bool) -> AsyncGRPOConfig:
    return AsyncGRPOConfig(
        output_dir=str(out),  # adapters are published under it, so the replicas must see it
        vllm_server_base_url=server,
        vllm_server_timeout=recipe.scheduling_timeout_s + 900,  # a replica may be queued, and then takes minutes
        ddp_timeout=recipe.scheduling_timeout_s + 1800,  # the other ranks wait while the first one does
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
        activation_checkpointing=recipe.gradient_checkpointing,
        max_inflight_tasks=recipe.in_flight,
        queue_maxsize=recipe.queue_size,
        max_staleness=recipe.max_staleness,
        weight_sync_steps=recipe.sync_every,
        save_steps=recipe.checkpoint_every,
        use_cpu=not gpu,
        bf16=gpu,
        report_to="trackio" if recipe.trackio else "none",
        project="lorasync",
        run_name=out.name,
        trackio_space_id=None if recipe.trackio in ("", "local") else recipe.trackio,
        trackio_static_space_id=False,
        hub_private_repo=True,
        disable_tqdm=True,
    )


def lora_config(recipe: Recipe) -> LoraConfig:
    targets = "all-linear" if recipe.target_modules == ["all-linear"] else recipe.target_modules
    return LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules=targets, task_type="CAUSAL_LM")


def train(out: Path, records: Path, server: str, resume: Path | None) -> None:
    run = runfolder.read_run(out)
    recipe, attempt = Recipe(**run["recipe"]), len(run["attempts"])
    model = str(out / runfolder.MODEL) if (out / runfolder.MODEL).is_dir() else recipe.model_source

    # On Jobs it is accelerate's configuration that asks for GPUs.
    sharded = os.environ.get("ACCELERATE_USE_FSDP") == "true"
    gpu = sharded or (recipe.backend == "local" and recipe.device == "cuda")
    if gpu:
        torch.cuda.init()  # fail now, and never train on a rented machine's CPU
    args = grpo_config(recipe, out, server, gpu)
    if args.process_index == 0:
        rewind_metrics(records / runfolder.METRICS, resume)

    compat.patch_trl(attention=None if gpu else "sdpa", untie_head=sharded)
    tokenizer = compat.plain_responses(AutoTokenizer.from_pretrained(model))
    own_reward = FileReward(str(out / runfolder.REWARD), recipe.reward.rpartition(":")[2])
    set_seed(recipe.seed)  # TRL draws the adapter before it seeds
    trainer = AsyncGRPOTrainer(
        model=model,
        args=args,
        peft_config=lora_config(recipe),
        train_dataset=Dataset.from_list(runfolder.read_rows(out / runfolder.PROBLEMS)),
        reward_funcs=BoxedReward(recipe.max_tokens, tokenizer.eos_token_id) if recipe.reward == "boxed" else own_reward,
        processing_class=tokenizer,
        callbacks=[Recorder(records / runfolder.METRICS)],
    )
    trainer.remove_callback(PrinterCallback)
    if attempt > 1:  # a replica, or its mount, may still hold the last attempt's later versions
        compat.name_adapters(trainer, f"trl-policy-a{attempt}")
    if recipe.sync == "background":
        publish_in_background(trainer, finish=False)  # the replicas end with the run
    if recipe.fast_step:
        speed_up(trainer.model, recipe.temperature)
    if recipe.skip_zero_advantages:
        skip_zero_advantages(trainer)
    trainer.train(resume_from_checkpoint=resume and str(resume))

    compat.save_adapter(trainer, str(out / runfolder.FINAL))
    if args.process_index == 0:
        runfolder.seal(out / runfolder.FINAL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a run folder that the launcher has prepared")
    parser.add_argument("--records", type=Path, required=True, help="where to write metrics.jsonl")
    parser.add_argument("--resume", type=Path, help="a complete checkpoint")
    parser.add_argument("--server", required=True, help="the proxy's URL")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("trl").setLevel(logging.INFO)
    train(**vars(parser.parse_args()))
