"""A recipe as TRL's AsyncGRPOConfig, and the check of its `[trl]` table."""

import dataclasses
import tempfile
import warnings
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks
from trl.experimental.async_grpo import AsyncGRPOConfig

from ..errors import InputError
from ..recipe import Recipe, suggestion
from ..trl_fields import OWNED


def server_timeout(recipe: Recipe) -> int:
    return recipe.scheduling_timeout_s + 900  # a replica may be queued, and then takes minutes


def grpo_config(recipe: Recipe, out: Path, server: str, gpu: bool, dtype: str = "bfloat16") -> AsyncGRPOConfig:
    defaults: dict[str, Any] = {
        "output_dir": str(out),  # adapters are published under it, so the replicas must see it
        "vllm_server_base_url": server,
        "vllm_server_timeout": server_timeout(recipe),
        "ddp_timeout": recipe.scheduling_timeout_s + 1800,  # the other ranks wait while the first one does
        "model_init_kwargs": {"revision": recipe.model_revision},
        "use_cpu": not gpu,
        "bf16": gpu and dtype == "bfloat16",
        "fp16": gpu and dtype == "float16",
        "project": "lorasync",
        "run_name": out.name,
        "trackio_space_id": None if recipe.trackio in ("", "local") else recipe.trackio,
        "trackio_static_space_id": False,
        "hub_private_repo": True,
        "disable_tqdm": True,
        # Otherwise a turn gets no gradient from the first token that the template spells differently.
        "fork_threshold_tokens": 0,
        # An adapter leaves the routers of a mixture of experts alone, so their loss would only compete with the reward.
        "router_aux_loss_coef": 0.0,
    }
    fields = defaults | {field: getattr(recipe, key) for field, key in OWNED.items()} | recipe.trl
    if fields.get("warmup_steps") and fields.get("lr_scheduler_type", "constant") == "constant":
        fields["lr_scheduler_type"] = "constant_with_warmup"  # `constant` ignores a warm-up without a word
    return AsyncGRPOConfig(**fields | {"report_to": recipe.trackers})


def check_trl_table(recipe: Recipe) -> None:
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(AsyncGRPOConfig) if field.init}
    for name, value in recipe.trl.items():
        if name not in types:
            raise InputError(f"TRL's AsyncGRPOConfig has no field {name!r}.{suggestion(name, list(types))}")
        try:
            TypeAdapter(types[name]).validate_python(value, strict=True)
        except ValidationError as error:
            raise InputError(f"trl.{name}={value!r}: {error.errors()[0]['msg']}.") from None
    here = recipe.model_copy(update={"trl": recipe.trl | {"tf32": None}})  # the trainer may have a GPU
    try:
        with tempfile.TemporaryDirectory() as out, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated")  # TRL's name, not the user's
            grpo_config(here, Path(out), "http://localhost", gpu=False)
        get_reporting_integration_callbacks(recipe.trackers)
    except (ValueError, TypeError) as error:
        raise InputError(f"TRL refuses the [trl] table: {error}") from None
    on_jobs = recipe.backend == "jobs"
    there = " ".join(recipe.pip_packages) if on_jobs else get_available_reporting_integrations()
    for tracker in recipe.trackers:
        if tracker not in there and not (tracker == "trackio" and recipe.trackio):
            cure = "add it to pip_packages" if on_jobs else "install it"
            raise InputError(f"trl.report_to needs the package {tracker}: {cure}.")
