"""What a replica must be before it gets any traffic."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from yarl import URL

from .replica import Replica, Trouble, object_with
from .settings import Expected
from .versions import lora_rank_limit, slots_needed

OVERLAP_NEEDS = (0, 27, 1)  # earlier, a load could swap adapters under running requests
LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Misconfigured(Exception):
    """A replica was started with the wrong flags."""


@dataclass(frozen=True)
class Info:
    """What a replica says of itself."""

    version: str
    model: str
    config: dict[str, Any]  # vLLM's resolved configuration

    def get(self, section: str, key: str) -> Any:
        return (self.config.get(section) or {}).get(key)

    @property
    def can_overlap(self) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.version)[:3])) >= OVERLAP_NEEDS


def check_urls(replicas: Sequence[str]) -> None:
    if isinstance(replicas, str) or any("," in replica for replica in replicas):
        raise ValueError("A replica is one URL. Repeat --replica for each, or give a list.")
    for url in map(URL, replicas):
        if url.user or url.password or url.query_string or url.fragment:
            raise ValueError(f"{url.host}'s URL may hold no credentials or query. Use --token-env or `token`.")
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(f"A replica is a URL such as http://127.0.0.1:8001, not {str(url)!r}.")
        if url.path.rstrip("/").endswith("/v1"):
            raise ValueError(f"Give {url.host} without /v1: the sync needs the routes above it.")
    if len({url.rstrip("/") for url in replicas}) < len(replicas):
        raise ValueError("A replica is listed twice.")


def check_token(token: str | None, replica: str) -> str | None:
    """Returns the token, if this replica may be sent it."""
    if not token:
        return None
    url = URL(replica)
    is_the_hubs = token.startswith("hf_") or token == os.environ.get("HF_TOKEN", "").strip()
    if is_the_hubs and url.scheme == "http" and url.host not in LOOPBACK:
        raise ValueError(f"{url.host} would get your Hub token in the clear. Use https, or another token.")
    return header_safe(token, "The token")


def header_safe(secret: str, what: str) -> str:
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError(f"{what} holds a line break or a character that no header carries.")
    return secret


async def read_info(replica: Replica) -> Info:
    await replica.list_models()
    shape = object_with("vllm_config", dict[str, Any])
    try:
        served = await replica.ask("GET", "/server_info?config_format=json", shape, timeout=30)
    except Trouble as trouble:
        if trouble.status == 404 and (await replica.call("GET", "/server_info")).no_such_route:
            raise Misconfigured("was started without VLLM_SERVER_DEV_MODE=1") from None
        raise
    config = served.vllm_config
    (config.get("model_config") or {}).pop("hf_token", None)
    version = (await replica.ask("GET", "/version", object_with("version", str))).version
    return Info(version, replica.base_model, config)


def errors(info: Info, expected: Expected, others: Mapping[Replica, Info]) -> Iterator[str]:
    if expected.model is None:
        for replica, other in others.items():
            if other.model != info.model:
                yield f"serves {info.model}, but {replica} serves {other.model}"
    elif expected.model not in (info.model, info.get("model_config", "model")):
        yield f"serves the model {info.model}, not {expected.model}"
    mode = info.get("model_config", "logprobs_mode")
    if mode != expected.logprobs_mode:
        yield f"has --logprobs-mode {mode}, not {expected.logprobs_mode}"
    length = info.get("model_config", "max_model_len")
    if length and length < (expected.context or 0):
        yield f"has --max-model-len {length}, and the trainer needs {expected.context}"
    if (info.get("parallel_config", "data_parallel_size") or 1) > 1:
        yield "has --data-parallel-size above 1, so a load would reach only one of its engines"
    if not info.config.get("lora_config"):
        yield "was started without --enable-lora"
        return
    slots = 0 if expected.max_staleness is None else slots_needed(expected.max_staleness)
    rank = lora_rank_limit(expected.rank) if expected.rank else 0
    for key, need in {"max_loras": slots, "max_lora_rank": rank}.items():
        have = info.get("lora_config", key)
        if not isinstance(have, int):
            raise Trouble(f"GET /server_info: {key} is {have}, and not a number")
        if have < need:
            yield f"has --{key.replace('_', '-')} {have}, and the trainer needs {need}"


def warnings(info: Info, others: Mapping[Replica, Info]) -> Iterator[str]:
    seed = info.get("model_config", "seed")
    twins = [str(r) for r, other in others.items() if other.get("model_config", "seed") == seed]
    if twins:
        yield f"shares --seed {seed} with {', '.join(twins)}, so they can return identical samples"
    slots, kept = info.get("lora_config", "max_loras"), info.get("lora_config", "max_cpu_loras")
    if kept is not None and kept <= slots:
        cure = f"Start it with --max-cpu-loras {4 * slots}"
        danger = "dies if it must read one again that TRL has deleted"
        yield f"keeps only {slots} adapters in memory, and {danger}. {cure}"
    if not info.can_overlap:
        yield f"runs vLLM {info.version}; before 0.27.1, overlap falls back to pause"
