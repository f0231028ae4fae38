"""The flags that a recipe gives a replica, whatever its engine and wherever it runs."""

from lorasync.sync import lora_rank_limit, slots_needed
from lorasync.sync.courier import MIDDLEWARE

from .keys import Recipe

VLLM_ENV = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}


def flags(**values: object) -> list[str]:
    """`max_loras=6` as `--max-loras 6`. True is a bare flag, and None or False none."""
    words = []
    for key, value in values.items():
        if value is not None and value is not False:
            words += ["--" + key.replace("_", "-")] + ([] if value is True else [str(value)])
    return words


def replica_flags(recipe: Recipe, index: int) -> list[str]:
    slots = slots_needed(versions_behind(recipe))
    return flags(
        revision=recipe.model_revision,
        max_model_len=recipe.context,
        logprobs_mode="processed_logprobs",
        generation_config="vllm",
        enable_lora=True,
        max_lora_rank=lora_rank_limit(recipe.rank),
        max_loras=slots,
        # An evicted adapter is read again from a folder that TRL may have deleted, and that kills the engine.
        max_cpu_loras=4 * slots,
        # TRL 1.14.2 sends no seed, so replicas with one seed would return the same samples.
        seed=(recipe.seed * 64 + index) % 2**32,  # vLLM seeds NumPy, which takes no more
        enable_prompt_tokens_details=True,
        max_num_seqs=recipe.max_num_seqs or None,
        middleware=MIDDLEWARE if recipe.transport == "direct" else None,
    )


def vllm_serve(recipe: Recipe, index: int, model: str, **where: object) -> list[str]:
    """A replica on a GPU of its own."""
    gpu = flags(served_model_name=recipe.model, **where, dtype="bfloat16", gpu_memory_utilization=0.85)
    return ["vllm", "serve", model, *gpu, *replica_flags(recipe, index), *recipe.vllm_args]


def versions_behind(recipe: Recipe) -> int:
    """How many adapters beside the newest may be in use. One under evaluation needs a slot, as an old version does."""
    return recipe.max_staleness + bool(recipe.eval_dataset)
