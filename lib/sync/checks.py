"""What a replica must be before it gets any traffic."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from .replica import Replica, Trouble
from .versions import lora_rank_limit, slots_needed

OVERLAP_NEEDS = (0, 27, 1)  # in some earlier releases a load could swap adapters under running requests


class Misconfigured(Exception):
    """A replica was started with the wrong flags."""


@dataclass(frozen=True)
class Expected:
    """What the trainer needs. With None, replicas are only compared with each other."""

    model: str | None = None
    max_staleness: int | None = None
    rank: int | None = None
    logprobs_mode: str = "processed_logprobs"


@dataclass(frozen=True)
class Info:
    version: str
    model: str
    config: dict[str, Any]  # vLLM's resolved configuration

    def get(self, section: str, key: str) -> Any:
        return (self.config.get(section) or {}).get(key)

    @property
    def can_overlap(self) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.version)[:3])) >= OVERLAP_NEEDS


class _ServerInfo(msgspec.Struct):
    vllm_config: dict[str, Any]


class _Version(msgspec.Struct):
    version: str


async def read_info(replica: Replica) -> Info:
    model = next(iter(await replica.list_models()))
    try:
        config = (await replica.json("GET", "/server_info?config_format=json", _ServerInfo, timeout=30)).vllm_config
    except Trouble as trouble:
        if trouble.status == 404 and (await replica.call("GET", "/server_info")).no_such_route:
            raise Misconfigured("was started without VLLM_SERVER_DEV_MODE=1") from None
        raise
    (config.get("model_config") or {}).pop("hf_token", None)
    return Info((await replica.json("GET", "/version", _Version)).version, model, config)


def check(info: Info, expected: Expected, others: Mapping[Replica, Info]) -> list[str]:
    """Raises Misconfigured with everything that is wrong, or returns warnings."""
    errors, warnings = [], []
    if expected.model is None:
        errors += [f"serves {info.model}, but {r} serves {o.model}" for r, o in others.items() if o.model != info.model]
    elif expected.model not in (info.model, info.get("model_config", "model")):
        errors.append(f"serves the model {info.model}, not {expected.model}")
    if (mode := info.get("model_config", "logprobs_mode")) != expected.logprobs_mode:
        errors.append(f"has --logprobs-mode {mode}, not {expected.logprobs_mode}")
    if (info.get("parallel_config", "data_parallel_size") or 1) > 1:
        errors.append("has --data-parallel-size above 1, so a load would reach only one of its engines")
    if not info.config.get("lora_config"):
        raise Misconfigured("; ".join([*errors, "was started without --enable-lora"]))
    needs = {
        "max_loras": None if expected.max_staleness is None else slots_needed(expected.max_staleness),
        "max_lora_rank": expected.rank and lora_rank_limit(expected.rank),
    }
    for key, need in needs.items():
        have, flag = info.get("lora_config", key), "--" + key.replace("_", "-")
        if need and have < need:
            errors.append(f"has {flag} {have}, and the trainer needs {need}")
        for replica, other in others.items():
            if not need and (theirs := other.get("lora_config", key)) != have:
                warnings.append(f"has {flag} {have}, but {replica} has {theirs}; the trainer is told the lower")
    if errors:
        raise Misconfigured("; ".join(errors))
    seed = info.get("model_config", "seed")
    if twins := [str(replica) for replica, other in others.items() if other.get("model_config", "seed") == seed]:
        warnings.append(f"shares --seed {seed} with {', '.join(twins)}, so they can return identical samples")
    if not info.can_overlap:
        warnings.append(f"runs vLLM {info.version}; before 0.27.1 a load needs a pause, so overlap falls back to pause")
    return warnings
