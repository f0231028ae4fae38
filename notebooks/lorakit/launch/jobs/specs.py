"""The Jobs of a run, as data. Needs no network."""

import math
import shlex
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorasync.sync.receiver import SECRET_ENV

from ... import runfolder
from ...recipe import Recipe
from ...vllm_flags import VLLM_ENV, flags, vllm_serve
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
# Not its nvidia-* packages: the image forces an NCCL that its own torch does not accept, so pip has to change that.
KEEP = "python3 -m pip list --format=freeze | grep -iE '^(torch|vllm|triton|flashinfer)' > keep.txt"
INSTALL = "python3 -m pip install --break-system-packages --constraint keep.txt --requirement"
ONLY_IF_IT_FAILS = "> pip.log 2>&1 || ! tail -n 30 pip.log"  # with --quiet, pip would not say what conflicts
# Neither package is installed in the image, so every process of the Job finds them through PYTHONPATH.
_UNPACK = 'cd "$(mktemp -d)" && python3 -m zipfile -e {code}/code.zip . && export PYTHONPATH="$PWD"'
_ADD_PINS = f"{KEEP} && ({INSTALL} {{code}}/requirements.txt {ONLY_IF_IT_FAILS})"
TRAINER_ENV = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # rows of changing length fragment the memory
CHECKING, PASSED = "checking: ", "ok  "  # how the lines of a rehearsal's log begin


@dataclass(frozen=True)
class JobSpec:
    """One Job, ready to be submitted."""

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
    needs_receiver_secret: bool = False
    own_secrets: list[str] = field(default_factory=list)  # names of variables that the launcher passes on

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
            *([["--secrets", SECRET_ENV]] if self.needs_receiver_secret else []),
            *(["--secrets", name] for name in self.own_secrets),
            ["--", self.image, *self.command],
        ]
        return " \\\n    ".join(["hf jobs run", *map(shlex.join, options)])


@dataclass(frozen=True)
class Launch:
    """One start of a run. A resume is another launch, with its own Jobs and its own copy of the code."""

    recipe: Recipe
    run: str  # its id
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

    @property
    def receiver_path(self) -> str:
        return f"{self.code_path}/middleware"

    @property
    def receiver_env(self) -> dict[str, str]:
        return {"PYTHONPATH": f"{MOUNT}/{self.receiver_path}"}

    @property
    def model(self) -> str:
        """A Hub name, or the bucket's copy of a model folder."""
        is_folder = Path(self.recipe.model_source).is_absolute()
        return f"{MOUNT}/{self.run_path}/{runfolder.MODEL}" if is_folder else self.recipe.model

    def job(self, name: str, image: str = PYTHON_IMAGE, flavor: str = WATCHDOG_FLAVOR, **settings: Any) -> JobSpec:
        labels = {KIT_LABEL: "1", RUN_LABEL: self.run, LAUNCH_LABEL: self.id, JOB_LABEL: name}
        # The service's own deadline backs up the watchdog's, so it comes a little later.
        deadline = self.recipe.scheduling_timeout_s + math.ceil(6 * self.recipe.poll_s)
        shared: dict[str, Any] = {"scheduling_timeout_s": deadline, "bucket": self.bucket}
        return JobSpec(name, image, flavor, labels=labels | {"name": f"{self.run}-{name}"}, **shared | settings)


def job_specs(launch: Launch, cost: Cost) -> list[JobSpec]:
    """In the order they start: the watchdog, the replicas, the trainer."""
    recipe, code, out = launch.recipe, f"{MOUNT}/{launch.code_path}", f"{MOUNT}/{launch.run_path}"
    who = flags(namespace=launch.namespace, launch=launch.id)
    limits = flags(poll_s=recipe.poll_s, scheduling_timeout_s=recipe.scheduling_timeout_s, timeout_s=cost.timeout_s)
    watch = ["python3", "-uP", f"{code}/watchdog.py", *who, *limits]
    watchdog = launch.job("watchdog", command=watch, timeout_s=cost.watchdog_timeout_s, needs_token=True)
    direct = recipe.transport == "direct"
    on_gpu: dict[str, Any] = {"image": VLLM_IMAGE, "timeout_s": cost.timeout_s, "needs_receiver_secret": direct}
    replicas = [
        launch.job(
            f"replica-{index}",
            flavor=recipe.replica_flavor,
            command=_replica_command(launch, index),
            env=VLLM_ENV,
            expose=[PORT],
            needs_token=True,  # for a private or gated model, and for the Hub's rate limits
            **on_gpu,
        )
        for index in range(recipe.replicas)
    ]
    arguments = who + flags(out=out, accelerate_config=f"{code}/accelerate.json")
    arguments += flags(start_s=round(1.5 * cost.start_up_s), step_s=cost.step_s)
    trainer = launch.job(
        "trainer",
        flavor=recipe.trainer_flavor,
        command=_in_order(_UNPACK.format(code=code), _ADD_PINS.format(code=code), _become("in_job", arguments)),
        env=TRAINER_ENV,
        writes=True,
        needs_token=True,
        own_secrets=tracker_keys(recipe),
        **on_gpu,
    )
    return [watchdog, *replicas, trainer]


def tracker_keys(recipe: Recipe) -> list[str]:
    """The variables that hold the logins for `trl.report_to`."""
    return [f"{name.upper()}_API_KEY" for name in ("wandb", "swanlab") if name in recipe.trackers]


def rehearsal_command(launch: Launch) -> list[str]:
    """The trainer Job's own first steps, with the checks of `doctor` between them."""
    code = f"{MOUNT}/{launch.code_path}"
    return _in_order(
        f"echo {CHECKING}unpacking the code",
        _UNPACK.format(code=code),
        f"echo {PASSED!r}code: unpacked from the bucket",
        f"echo {CHECKING}giving the flags of a replica to vLLM",
        shlex.join(_replica_command(launch, 0, "python3", f"{code}/vllm_parser.py")),
        f"echo {CHECKING}installing the pinned packages",
        _ADD_PINS.format(code=code),
        _become("rehearsal", flags(out=f"{MOUNT}/{launch.run_path}")),
    )


def _replica_command(launch: Launch, index: int, *given_to: str) -> list[str]:
    command = [*given_to, *vllm_serve(launch.recipe, index, launch.model, host="0.0.0.0", port=PORT)]
    if launch.recipe.transport != "direct":
        return command
    # The receiver runs from a local copy. With the mount on the import path, a hiccup there could break any import.
    copy = f'export PYTHONPATH="$(mktemp -d)" && cp {MOUNT}/{launch.receiver_path}/receiver.py "$PYTHONPATH"'
    return [*_in_order(copy, 'exec "$@"'), "bash", *command]


def _in_order(*steps: str) -> list[str]:
    return ["bash", "-c", " && ".join(steps)]


def _become(module: str, arguments: list[str]) -> str:
    return "exec " + shlex.join(["python3", "-u", "-m", f"lorakit.launch.{module}", *arguments])


def requirements(recipe: Recipe) -> str:
    extra = [*recipe.pip_packages, *([TRACKIO] if recipe.trackio else [])]
    return Path(__file__).with_name("requirements.txt").read_text() + "".join(f"{line}\n" for line in extra)


def accelerate_config(recipe: Recipe) -> dict[str, Any]:
    config = tomllib.loads(Path(__file__).with_name("accelerate.toml").read_text())
    config["fsdp_config"]["fsdp_reshard_after_forward"] = recipe.reshard_after_forward
    return config | {"num_processes": recipe.ranks}
