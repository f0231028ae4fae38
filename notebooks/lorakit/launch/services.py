"""Turns a recipe into the commands that a backend starts. Starts nothing itself."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lorasync.proxy.router import default_imbalance
from lorasync.sync.courier import RECEIVER_FILE
from lorasync.sync.receiver import FOLDER_ENV

from .. import toys
from ..cores import usable_cores
from ..devices import find_card
from ..recipe import Recipe
from ..torch_quirks import allocator_environment, malloc_environment
from ..vllm_flags import VLLM_ENV, flags, replica_flags, versions_behind
from .memory import A_SMALL_CARD, shares

TOKEN_ENV = "LORASYNC_GATEWAY_TOKEN"
CPU_CACHE_TOKENS = 16_384
MOST_THREADS = 4  # for one process

_VLLM_HERE_ENV = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}

# vLLM's CPU build: its smallest block is 32, and its LoRA layers have no float32.
VLLM_CPU_FLAGS = ["--enforce-eager", "--dtype", "float32", "--lora-dtype", "bfloat16", "--block-size", "32"]
VLLM_CPU_ENV = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


@dataclass(frozen=True)
class Service:
    name: str
    role: Literal["replica", "gateway", "proxy", "trainer"]
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    url: str | None = None


@dataclass(frozen=True)
class Vllm:
    """The installation that `engine=vllm` starts."""

    python: str = sys.executable
    cpu_build: bool = False


@dataclass(frozen=True)
class Folders:
    out: Path  # the run folder, which the replicas see
    records: Path  # what is written all the time. On Jobs that is a local disk, and elsewhere the run folder
    mirrors: Path
    checkpoint: Path | None = None
    accelerate_config: Path | None = None
    replicas_file: Path | None = None  # names the replicas, a URL a line, where more may join later


def module(name: str) -> list[str]:
    package = "lorasync" if name == "proxy" else "lorakit"
    return [sys.executable, "-P", "-m", f"{package}.{name}"]  # -P: files in the user's directory shadow nothing


def replica_services(recipe: Recipe, bucket: Path, mirrors: Path, ports: Iterator[int], vllm: Vllm) -> list[Service]:
    """Each replica, and the gateway before it."""
    services = []
    for index in range(recipe.replicas):
        own_disk = mirrors / f"received-{index}" if recipe.transport == "direct" else None
        replica = _replica(recipe, index, next(ports), own_disk, vllm)
        port = next(ports)
        gateway = module("local.gateway") + flags(port=port, upstream=replica.url, token_env=TOKEN_ENV)
        if recipe.bucket_lag_s:
            mirror = mirrors / str(index)
            gateway += flags(bucket=bucket, mirror=mirror, own_disk=own_disk, lag_s=recipe.bucket_lag_s)
        services += [replica, Service(f"gateway-{index}", "gateway", gateway, {}, _url(port))]
    return services


def _replica(recipe: Recipe, index: int, port: int, own_disk: Path | None, vllm: Vllm) -> Service:
    program, env = _vllm_here(recipe, vllm) if recipe.engine == "vllm" else _embedded(recipe)
    if own_disk:
        env |= {FOLDER_ENV: str(own_disk), "PYTHONPATH": str(RECEIVER_FILE.parent)}
    where = flags(served_model_name=recipe.model, host="127.0.0.1", port=port)
    command = [*program, *where, *replica_flags(recipe, index), *recipe.vllm_args]
    return Service(f"replica-{index}", "replica", command, env, _url(port))


def proxy_service(
    recipe: Recipe,
    replicas: Sequence[str],
    token_env: str | None,
    records: Path,
    port: int,
    replicas_file: Path | None = None,
) -> Service:
    command = module("proxy") + [word for url in replicas for word in ("--replica", url)]
    command += flags(
        port=port,
        replicas_file=replicas_file,
        token_env=token_env,
        sync="pause" if recipe.sync == "pause" else "overlap",
        transport=recipe.transport,
        routing=recipe.routing,
        imbalance=default_imbalance(recipe.routing, recipe.group_size),
        retry_s=recipe.retry_s,
        stall_s=recipe.stall_s,
        no_policy_check=not recipe.policy_check,
        model=recipe.model,
        max_staleness=versions_behind(recipe),
        rank=recipe.rank,
        context=recipe.context,
        records=records,
    )
    return Service("proxy", "proxy", command, {}, _url(port))


def trainer_services(recipe: Recipe, folders: Folders, server: str | None, ports: Iterator[int]) -> list[Service]:
    arguments = flags(out=folders.out, records=folders.records, server=server, resume=folders.checkpoint)
    if folders.accelerate_config:
        launch = flags(config_file=folders.accelerate_config, main_process_port=next(ports), module=True)
        accelerate = [sys.executable, "-m", "accelerate.commands.launch", *launch]
        command = [*accelerate, "lorakit.train.script", *arguments]
        return [Service("trainer", "trainer", command)]
    # One process a rank. Not `torchrun`, whose workers outlive it when it is killed.
    world = {
        "WORLD_SIZE": str(recipe.ranks),
        "LOCAL_WORLD_SIZE": str(recipe.ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(next(ports)),
    }
    services = []
    for rank in range(recipe.ranks):
        env = _sharing(recipe)
        if recipe.ranks > 1:
            env |= world | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        name = f"trainer-{rank}" if rank else "trainer"
        services.append(Service(name, "trainer", module("train.script") + arguments, env))
    return services


def local_plan(recipe: Recipe, folders: Folders, ports: Iterator[int], vllm: Vllm) -> list[Service]:
    """Everything that runs on the trainer's machine: with `replica_urls`, only the proxy and the trainer."""
    replicas, urls, token_env = [], recipe.replica_urls, recipe.replica_token_env or None
    if not urls:
        replicas = replica_services(recipe, folders.out, folders.mirrors, ports, vllm)
        urls, token_env = [str(service.url) for service in replicas if service.role == "gateway"], TOKEN_ENV
    proxy = proxy_service(recipe, urls, token_env, folders.records, next(ports), folders.replicas_file)
    return [*replicas, proxy, *trainer_services(recipe, folders, proxy.url, ports)]


def engine_settings(recipe: Recipe) -> dict[str, Any]:
    """What the embedded engine takes from the recipe's device."""
    if recipe.device != "cpu":
        card = find_card(recipe.device) or A_SMALL_CARD
        share = shares(recipe, card)
        cache = {"num_gpu_blocks_override": share.cache_tokens // 16} if share else {}  # the engine's block size
        return {"device": recipe.device, "dtype": card.engine_dtype, **cache}
    if recipe.model in toys.FOLDERS:  # the course studies vLLM's blocks of 16 on these
        return {}
    # A group then shares its prompt up to the last token. With blocks of 16, each rollout computes the end again.
    return {"block_size": 1, "num_gpu_blocks_override": CPU_CACHE_TOKENS}


def _embedded(recipe: Recipe) -> tuple[list[str], dict[str, str]]:
    program = module("local.engine") + flags(model=recipe.model_source, token_time_s=recipe.token_time_s or None)
    env = _sharing(recipe)
    if recipe.device == "cpu" and recipe.model not in toys.FOLDERS:  # it borrows the trainer's cores while they idle
        env["OMP_NUM_THREADS"] = _threads(usable_cores() // recipe.replicas)
    return program + flags(**engine_settings(recipe)), env


def _vllm_here(recipe: Recipe, vllm: Vllm) -> tuple[list[str], dict[str, str]]:
    program = [vllm.python, "-P", str(Path(__file__).with_name("serve_with_vllm.py")), "serve", recipe.model_source]
    env = VLLM_ENV | _VLLM_HERE_ENV | _sharing(recipe)
    if vllm.cpu_build:
        return program + VLLM_CPU_FLAGS, env | VLLM_CPU_ENV
    card = find_card(recipe.device) or A_SMALL_CARD
    share = shares(recipe, card) if recipe.device == "cuda" else None
    if not share:
        return program + flags(gpu_memory_utilization=round(0.8 / recipe.replicas, 2)), env
    # Left to size its cache, vLLM would count what the trainer loads in the meantime as its own.
    fraction = round(min(0.9, share.replica_gb / card.gb), 3)
    return program + flags(gpu_memory_utilization=fraction, kv_cache_memory_bytes=share.cache_bytes), env


def _sharing(recipe: Recipe) -> dict[str, str]:
    # Left alone, every process takes all the cores, and their threads spend the time waiting for each other.
    env = {"OMP_NUM_THREADS": _threads(usable_cores() // (recipe.replicas + recipe.ranks))}
    if recipe.device == "cuda":  # tensors of ever new sizes leave gaps, which no other process on the card can use
        env |= allocator_environment()
    if recipe.device == "cpu":
        env |= malloc_environment()
    return env


def _threads(cores: int) -> str:
    return str(max(1, min(MOST_THREADS, cores)))


def _url(port: int) -> str:
    return f"http://127.0.0.1:{port}"
