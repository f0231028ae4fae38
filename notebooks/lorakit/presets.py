"""Named recipes, as changes to the defaults."""

from typing import Any

# What a preset for this machine becomes with any model but a toy: a Hub model is hundreds of times larger.
# These are what make `smol` learn in minutes. docs/speed.md has the reasons.
ON_A_CPU: dict[str, Any] = {
    "learning_rate": 1e-3,
    "group_size": 8,
    "micro_batch": 8,
    "accumulation": 2,
    "share_prompts": True,
    "skip_zero_advantages": True,
    "max_tokens": 64,
    "context": 512,
    "in_flight": 32,
    "queue_size": 32,
    "replicas": 1,
    "sync": "background",
    "sync_every": 1,
    "lookahead": 1,
    "checkpoint_every": 4,
    "keep_checkpoints": 2,
}

# The same on one GPU of 16 GB, and never run on one. docs/hardware.md reasons out the sizes.
_ON_A_GPU = ON_A_CPU | {"learning_rate": 4e-4, "micro_batch": 4, "accumulation": 16, "gradient_checkpointing": True}
_ON_A_GPU |= {"max_tokens": 512, "context": 1024, "in_flight": 128, "queue_size": 128, "checkpoint_every": 10}


def _for_a_real_model(device: str, max_tokens: int = 0) -> dict[str, Any]:
    """Longer replies go through the trainer in smaller micro-batches, so that a step's memory stays the same."""
    sizes = ON_A_CPU if device == "cpu" else _ON_A_GPU
    row, step = sizes["micro_batch"] * sizes["max_tokens"], sizes["micro_batch"] * sizes["accumulation"]
    micro_batch = next((size for size in (8, 4, 2) if size * (max_tokens or sizes["max_tokens"]) <= row), 1)
    return sizes | {"micro_batch": micro_batch, "accumulation": step // micro_batch}


# The five runs of huggingface.co/blog/asyncgrpo-lora-hfjobs, each as a change to the one before.
# expected_step_s is the published step plus a quarter of the published sync. Runs 3 and 4 report no step, so theirs is
# run 5's plus run 3's wait for rollouts; run 2 reports no sync, so its is run 1's. A plan scales the figure to whatever
# model, length, batch and hardware the recipe has.
_RUN1: dict[str, Any] = {
    "backend": "jobs",
    "engine": "vllm",
    "device": "cuda",
    "model": "Qwen/Qwen2.5-Math-1.5B",
    "dataset": "sail/Sanity-Test-R1D-1.5B",
    "steps": 500,
    "rank": 1,
    "alpha": 2,
    "learning_rate": 4e-5,
    "adam_beta2": 0.95,
    "group_size": 8,
    "max_tokens": 3000,
    "context": 4096,
    "max_staleness": 4,
    "sync_every": 4,
    "sync": "pause",
    "routing": "published",
    "retry_s": 2.0,
    "checkpoint_every": 50,
    "keep_checkpoints": 3,  # the mount lists every folder that it has seen, and the Hub limits such calls
    "ranks": 2,
    "micro_batch": 1,
    "accumulation": 64,
    "token_budget": 0,
    "gradient_checkpointing": True,
    "reshard_after_forward": True,
    "replicas": 2,
    "in_flight": 128,
    "queue_size": 512,
    "trainer_flavor": "h200x2",
    "replica_flavor": "h200",
    "expected_step_s": 22.9 + 8.5 / 4,
    "max_cost_usd": 100,
}
_RUN2 = _RUN1 | {"token_budget": 16_384, "accumulation": 6, "expected_step_s": 5.9 + 8.5 / 4, "max_cost_usd": 40}
_RUN3 = _RUN2 | {"gradient_checkpointing": False, "expected_step_s": 5.4 + 7.6 / 4}
_RUN4 = _RUN3 | {"replicas": 3, "retry_s": 0.5, "reshard_after_forward": False, "expected_step_s": 5.4 + 5.8 / 4}
_RUN4["max_cost_usd"] = 45
_RUN5 = _RUN4 | {"in_flight": 384, "queue_size": 768, "expected_step_s": 4.8 + 6.2 / 4}

PUBLISHED = {"run1": _RUN1, "run2": _RUN2, "run3": _RUN3, "run4": _RUN4, "run5": _RUN5}

# Ours, and never run. Its pace is run 5's published step with no wait for a sync: the fast step's gain is unmeasured.
# Notebook 07 derives the sizes, and notebook 10 says why it has no lookahead.
_RUN6 = _RUN5 | {
    "sync": "background",
    "transport": "direct",
    "sync_every": 2,
    "max_staleness": 8,
    "fast_step": True,
    "skip_zero_advantages": True,
    "routing": "prefix",
    "in_flight": 512,
    "queue_size": 256,
    "expected_step_s": 4.8,
    "max_cost_usd": 30,
}

# The cheapest run that does all that a long one does. It shards over two GPUs, unloads an adapter and prunes a
# checkpoint at step 4, and deletes an adapter's folder at step 5.
_SMOKE = _RUN5 | {
    "steps": 6,
    "sync_every": 1,
    "max_staleness": 3,
    "checkpoint_every": 1,
    "trainer_flavor": "a10g-largex2",
    "replica_flavor": "l4x1",
    "replicas": 2,
    "token_budget": 4096,
    "accumulation": 4,
    "gradient_checkpointing": True,
    "in_flight": 64,
    "queue_size": 64,
    "max_cost_usd": 4,
}

# The published system on the two cheapest GPUs with bfloat16, and never run. docs/jobs.md reasons out the sizes.
_BUDGET = _RUN5 | {
    "model": "Qwen/Qwen2.5-0.5B-Instruct",
    "dataset": "openai/gsm8k",
    "subset": "main",
    "eval_dataset": "openai/gsm8k",
    "eval_samples": 1,
    "steps": 200,
    "learning_rate": 2e-4,  # at the published one, the reward takes 150 steps to double
    "max_tokens": 512,
    "context": 1024,
    "trainer_flavor": "l4x1",
    "replica_flavor": "l4x1",
    "ranks": 1,
    "replicas": 1,
    "token_budget": 4096,
    "accumulation": 12,
    "in_flight": 128,
    "queue_size": 128,
    "max_cost_usd": 3,
}

# The laptop's task, batch and learning rate, on rollouts that are a step or two old.
_FRESH: dict[str, Any] = {"transport": "direct", "sync": "background", "sync_every": 1, "lookahead": 1}
_FRESH["replicas"] = 1  # a second one would take a laptop's core from the trainer

_TOOLS = _FRESH | {"model": "toy-tools", "dataset": "toy-tools", "tools": ["toy-tools"], "steps": 40}
_TOOLS |= {"eval_dataset": "toy", "eval_samples": 1}

_SMOL = ON_A_CPU | {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dataset": "toy-stories",
    "eval_dataset": "toy",
    "eval_samples": 2,
    "system_prompt": "Answer briefly.",
    "reward": "brief",
    "steps": 24,
    "learning_rate": 2e-3,
    "max_tokens": 24,
    "context": 256,
    "policy_check": False,  # it compares replicas, and its probes would take a tenth of this one's time
}

# The task of `budget`, in half the steps at twice the learning rate.
_GPU = _ON_A_GPU | {key: _BUDGET[key] for key in ("model", "dataset", "subset", "eval_dataset", "eval_samples")}
_GPU |= {"device": "cuda", "steps": 100}

PRESETS: dict[str, dict[str, Any]] = {
    "laptop": {},
    "fresh": _FRESH,
    "tools": _TOOLS,
    "smol": _SMOL,
    "gpu": _GPU,
    "smoke": _SMOKE,
    "budget": _BUDGET,
    **PUBLISHED,
    "run6": _RUN6,
}
