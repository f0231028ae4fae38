"""The Jobs of a run, as data. Needs no network."""

import hashlib
import math
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import runfolder
from ...presets import PUBLISHED
from ...recipe import Recipe
from ..services import PACKAGE, VLLM_ENV, flags, vllm_serve
from .cost import WATCHDOG_FLAVOR, Cost
from .watchdog import JOB_LABEL, LAUNCH_LABEL

VLLM_IMAGE = "vllm/vllm-openai:v0.27.1"
PYTHON_IMAGE = "python:3.12-slim"
MOUNT = "/lora"
PORT = 8000
KIT_LABEL, RUN_LABEL = "lorasync", "lorasync-run"
TRACKIO = "trackio==0.47.0"
IN_THE_IMAGE = ("aiohttp", "numpy", "pydantic", "pyyaml", "regex", "requests", "sympy", "torch")  # vLLM needs them

# Holding the image's own builds as constraints makes pip fail where it would otherwise replace one.
KEEP = "python3 -m pip list --format=freeze | grep -iE '^(torch|vllm|triton|nvidia|flashinfer)' > keep.txt"
INSTALL = "python3 -m pip install --quiet --break-system-packages --constraint keep.txt --requirement"


@dataclass(frozen=True)
class JobSpec:
    name: str
    image: str
    flavor: str
    command: list[str]
    timeout_s: int
    scheduling_timeout_s: int
    labels: dict[str, str]
    bucket: str
    writes: bool = False
    needs_token: bool = False
    expose: list[int] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)

    def cli(self) -> str:
        """The same Job, for the `hf` command."""
        options = [
            ["--detach", "--namespace", self.bucket.partition("/")[0], "--flavor", self.flavor],
            ["--timeout", f"{self.timeout_s}s", "--scheduling-timeout", f"{self.scheduling_timeout_s}s"],
            [word for key, value in self.labels.items() for word in ("--label", f"{key}={value}")],
            ["--volume", f"hf://buckets/{self.bucket}:{MOUNT}:{'rw' if self.writes else 'ro'}"],
            *(["--env", f"{key}={value}"] for key, value in self.env.items()),
            *(["--expose", str(port)] for port in self.expose),
            *([["--secrets", "HF_TOKEN"]] if self.needs_token else []),
            ["--", self.image, *self.command],
        ]
        return " \\\n    ".join(["hf jobs run", *map(shlex.join, options)])


def run_name(out: str | Path) -> str:
    """A run is known by its folder's name, which labels its Jobs and names its folder in the bucket."""
    name = Path(out).resolve().name
    safe = re.sub(r"[^A-Za-z0-9_-]", "-", name)[:60]
    return name if safe == name else f"{safe[:53]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


@dataclass(frozen=True)
class Launch:
    """One start of a run. A resume is another launch, with its own Jobs and its own copy of the code."""

    recipe: Recipe
    run: str
    namespace: str
    id: str

    @property
    def bucket(self) -> str:
        return f"{self.namespace}/{self.recipe.bucket}"

    @property
    def run_path(self) -> str:
        return f"runs/{self.run}"

    @property
    def code_path(self) -> str:
        return f"code/{self.id}"

    def job(self, name: str, **settings: Any) -> JobSpec:
        labels = {KIT_LABEL: "1", RUN_LABEL: self.run, LAUNCH_LABEL: self.id, JOB_LABEL: name}
        # The service's own deadline backs up the watchdog's, so it comes a little later.
        deadline = self.recipe.scheduling_timeout_s + math.ceil(6 * self.recipe.poll_s)
        shared: dict[str, Any] = {"scheduling_timeout_s": deadline, "bucket": self.bucket}
        return JobSpec(name=name, labels=labels | {"name": f"{self.run}-{name}"}, **shared | settings)


def job_specs(launch: Launch, cost: Cost) -> list[JobSpec]:
    """In the order they start: the watchdog, the replicas, the trainer."""
    recipe, code, out = launch.recipe, f"{MOUNT}/{launch.code_path}", f"{MOUNT}/{launch.run_path}"
    who = flags(namespace=launch.namespace, launch=launch.id)
    limits = flags(poll_s=recipe.poll_s, scheduling_timeout_s=recipe.scheduling_timeout_s, timeout_s=cost.timeout_s)
    watchdog = launch.job(
        "watchdog",
        image=PYTHON_IMAGE,
        flavor=WATCHDOG_FLAVOR,
        command=["python3", "-u", f"{code}/watchdog.py", *who, *limits],
        timeout_s=cost.watchdog_timeout_s,
        needs_token=True,
    )
    model = f"{out}/{runfolder.MODEL}" if Path(recipe.model_source).is_absolute() else recipe.model
    on_gpu = {"image": VLLM_IMAGE, "timeout_s": cost.timeout_s}
    replicas = [
        launch.job(
            f"replica-{index}",
            flavor=recipe.replica_flavor,
            command=vllm_serve(recipe, index, model, host="0.0.0.0", port=PORT),
            env=VLLM_ENV,
            expose=[PORT],
            needs_token=True,  # for a private or gated model, and for the Hub's rate limits
            **on_gpu,
        )
        for index in range(recipe.replicas)
    ]
    inside = ["python3", "-u", "-m", f"{PACKAGE}.launch.jobs.inside", *who]
    script = [
        'cd "$(mktemp -d)"',
        shlex.join(["python3", "-m", "zipfile", "-e", f"{code}/code.zip", "."]),
        KEEP,
        f"{INSTALL} {shlex.quote(f'{code}/requirements.txt')}",
        "exec " + shlex.join(inside + flags(out=out, accelerate_config=f"{code}/accelerate.json")),
    ]
    command = ["bash", "-c", " && ".join(script)]
    trainer = launch.job(
        "trainer", flavor=recipe.trainer_flavor, command=command, writes=True, needs_token=True, **on_gpu
    )
    return [watchdog, *replicas, trainer]


def requirements(recipe: Recipe) -> str:
    extra = [*recipe.pip_packages, *([TRACKIO] if recipe.trackio else [])]
    return Path(__file__).with_name("requirements.txt").read_text() + "".join(f"{line}\n" for line in extra)


def accelerate_config(recipe: Recipe) -> dict[str, Any]:
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "mixed_precision": "bf16",
        "num_machines": 1,
        "num_processes": recipe.ranks,
        "use_cpu": False,
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            # A full state dict has been seen to keep only rank 0's shard of the adapter.
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
            "fsdp_reshard_after_forward": recipe.reshard_after_forward,
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_offload_params": False,
            "fsdp_activation_checkpointing": False,
        },
    }


_NOT_THE_EXPERIMENT = {"max_cost_usd", "expected_step_s", "scheduling_timeout_s", "poll_s", "namespace", "bucket"}
_ALWAYS_DIFFERENT = [
    "TRL is the 1.14.2 release. The published runs used its pull request's branch.",
    "Each replica has its own --seed, so that two cannot return the same samples.",
    "--max-cpu-loras is four times the slots (published: 8), so that no adapter is read again after TRL deleted it.",
    "--enable-prompt-tokens-details is on, so that real cache hits are recorded.",
    "No NCCL fallback is configured. A recipe that would need it is refused.",
    "The proxy is this kit's: it checks each load's policy and carries on without a failed replica.",
    "Problems are shuffled by the seed, and those too long for the context are left out.",
    "A watchdog Job stops the others, and timeouts follow from the spending cap (published: 4 hours).",
]


def differences(recipe: Recipe) -> list[str]:
    """Every way in which this differs from the nearest published run."""
    ours = recipe.model_dump(exclude=_NOT_THE_EXPERIMENT)

    def changes(run: str) -> list[str]:
        theirs = Recipe(**PUBLISHED[run]).model_dump()
        return [f"{key} is {ours[key]!r} ({run}: {theirs[key]!r})." for key in ours if ours[key] != theirs[key]]

    return min(map(changes, reversed(PUBLISHED)), key=len) + _ALWAYS_DIFFERENT
