"""The fields of TRL's AsyncGRPOConfig that a recipe's `[trl]` table may not set, and why."""

import tomllib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_TABLES = tomllib.loads(Path(__file__).with_name("trl_fields.toml").read_text())
OWNED, OWNED_IN_EFFECT, WOULD_BREAK = _TABLES["owned"], _TABLES["owned_in_effect"], _TABLES["would_break"]
SAMPLING: dict[str, Any] = {"top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}  # each is off at this
ENDLESS_SCHEDULES = ("constant", "constant_with_warmup", "inverse_sqrt")


def for_generate(temperature: float, changes: Mapping[str, Any]) -> dict[str, Any]:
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
