"""The fields of TRL's AsyncGRPOConfig that a recipe's `[trl]` table may not set, and why."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

OWNED = {  # each field's value is this recipe key's
    "max_steps": "steps",
    "seed": "seed",
    "learning_rate": "learning_rate",
    "adam_beta2": "adam_beta2",
    "num_generations": "group_size",
    "temperature": "temperature",
    "max_completion_length": "max_tokens",
    "per_device_train_batch_size": "micro_batch",
    "gradient_accumulation_steps": "accumulation",
    "token_budget": "token_budget",
    "activation_checkpointing": "gradient_checkpointing",
    "max_inflight_tasks": "in_flight",
    "queue_maxsize": "queue_size",
    "max_staleness": "max_staleness",
    "weight_sync_steps": "sync_every",
    "save_steps": "checkpoint_every",
}
OWNED_IN_EFFECT = {
    "num_train_epochs": "steps",
    "data_seed": "seed",
    "gradient_checkpointing": "gradient_checkpointing",
    "save_total_limit": "keep_checkpoints",
    "use_cpu": "device",
    "bf16": "device",
    "fp16": "device",
    "trackio_space_id": "trackio",
    "output_dir": "--out",
    "vllm_server_base_url": "replica_urls",
    "resume_from_checkpoint": "init_adapter",
}
WOULD_BREAK = {
    "model_init_kwargs trust_remote_code": "the replicas would not load the same model. Name a folder that holds it",
    "fsdp* deepspeed parallelism_config accelerator_config": "the launcher sets up the ranks, and the sync needs that",
    "dataloader_* auto_find_batch_size ignore_data_skip": "rollouts come from a live queue, which one process reads",
    "save_* load_best_model_at_end enable_jit_checkpoint": "a resume needs whole checkpoints, sealed by the kit",
    "logging_steps logging_strategy": "the launcher and the report need a line of metrics for every step",
    "eval_* do_eval metric_for_best_model": "TRL's async trainer cannot evaluate. Set the recipe's eval_dataset",
    "push_to_hub hub_token": "a run folder must hold no token. Upload final-adapter afterwards",
    "use_liger_kernel": "TRL's async trainer does not support it",
}
SAMPLING: dict[str, Any] = {"top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}  # each is off at this
ENDLESS_SCHEDULES = ("constant", "constant_with_warmup", "inverse_sqrt")


def _for_generate(temperature: float, changes: Mapping[str, Any]) -> dict[str, Any]:
    """What makes transformers sample as the replicas do, whatever the model's own defaults are."""
    settings = SAMPLING | dict(changes)
    if not temperature:
        return {"do_sample": False, "repetition_penalty": settings["repetition_penalty"]}
    return settings | {"do_sample": True, "temperature": temperature, "top_k": max(0, settings["top_k"])}


def refusal(field: str) -> str | None:
    if key := (OWNED | OWNED_IN_EFFECT).get(field):
        return f"trl.{field} belongs to the recipe: use {key}."
    for patterns, reason in WOULD_BREAK.items():
        if any(fnmatchcase(field, pattern) for pattern in patterns.split()):
            return f"trl.{field} cannot be set: {reason}."
    return None


def depends_on_steps(fields: Mapping[str, Any]) -> bool:
    """Whether the learning rate of a step would have been another, had the run been planned longer."""
    warm_up_is_a_share = 0 < float(fields.get("warmup_steps", 0)) < 1
    return warm_up_is_a_share or fields.get("lr_scheduler_type", "constant") not in ENDLESS_SCHEDULES
