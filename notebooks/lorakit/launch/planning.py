"""`lorasync plan`: what a recipe would start, and what it would cost. Needs no token, and works offline."""

import itertools
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lorasync.proxy.config import check_urls
from lorasync.sync.courier import RECEIVER_FILE
from lorasync.sync.receiver import SECRET_ENV

from ..devices import find_card
from ..errors import InputError
from ..recipe import BUILT_IN, PATH_KEYS, Recipe
from ..task.tables import SUFFIXES
from .fleet import find_vllm
from .jobs.cost import PRICES, estimate, paced_by
from .jobs.hardware import unchecked
from .jobs.specs import Launch, differences, job_specs, run_name
from .memory import A_SMALL_CARD, check_room, shares
from .services import VLLM_ENV, Folders, Vllm, local_plan, vllm_serve
from .task import check_trl_settings

_ON_THE_HUB = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def plan(recipe: Recipe, out: str | Path = "run") -> dict[str, Any]:
    check_trl_settings(recipe)
    planned: dict[str, Any] = {"recipe": recipe.model_dump()}
    if recipe.backend == "jobs":
        cost = estimate(recipe)
        specs = job_specs(Launch(recipe, run_name(out), recipe.namespace or "USER", "LAUNCH"), cost)
        jobs = [asdict(spec) | {"price_usd": PRICES[spec.flavor], "cli": spec.cli()} for spec in specs]
        planned |= {"jobs": jobs, "differences": differences(recipe), "cost": asdict(cost)}
        live = "today's prices and free hardware, which `run` and `doctor` ask the Hub for"
        return planned | {"paced_by": paced_by(recipe), "unchecked": [*unchecked(recipe), live]}
    try:
        check_urls(recipe.replica_urls)
    except ValueError as error:
        raise InputError(f"replica_urls: {error}") from None
    doubts, vllm = list(_unchecked_files(recipe)), Vllm()
    try:
        vllm = find_vllm(recipe)
    except InputError:  # a plan can be shown before vLLM is installed
        doubts.append("vLLM, which is not installed")
    card = find_card(recipe.device)
    memory = card and check_room(recipe, card)
    if not (needed := shares(recipe, card or A_SMALL_CARD)):
        doubts.append(f"memory: the configuration of {recipe.model} is out of reach")
    if not card:
        there = f". On a T4 it would take up to {needed.most_gb:.1f} GB (modelled)" if needed else ""
        doubts.append(f"memory: there is no device={recipe.device} here, so `run` would refuse this recipe{there}")
    planned |= {"memory": memory, "unchecked": doubts}
    services = local_plan(recipe, Folders(Path(out), Path(out), Path("MIRRORS")), itertools.count(8000), vllm)
    own = [vllm_serve(recipe, index, recipe.model_source) for index in range(len(recipe.replica_urls))]
    return planned | {"services": list(map(asdict, services)), "own_replicas": own, "cost": {"per_hour_usd": 0}}


def _unchecked_files(recipe: Recipe) -> Iterator[str]:
    """Refuses a file that is missing."""
    sources = [(key, getattr(recipe, key)) for key in PATH_KEYS]
    sources += [(label, label.rpartition(":")[0]) for label in recipe.own_code]
    for name, source in sources:
        if source in ("", *BUILT_IN) or Path(source).exists():
            continue
        if source.lower().endswith((*SUFFIXES, ".xlsx", ".py")) or not _ON_THE_HUB.fullmatch(source):
            raise InputError(f"{name}: there is no file or folder {source}.")
        yield f"{name}={source}, which is no file or folder here, so `run` will ask the Hub for it"
    yield "the problems' columns and lengths, the model's template, and the reward. `lorasync try` checks those"


def describe(planned: dict[str, Any]) -> str:
    return "\n".join(_jobs(planned) if "jobs" in planned else _processes(planned))


def _shell(env: dict[str, str], command: list[str]) -> str:
    return "  " + shlex.join([*(f"{key}={value}" for key, value in env.items()), *command])


def _processes(planned: dict[str, Any]) -> list[str]:
    lines = ["Processes on this machine, at no cost. A run takes free ports in place of these."]
    for service in planned["services"]:
        lines += ["", service["name"], _shell(service["env"], service["command"])]
    lines += _own_replicas(planned) if planned["own_replicas"] else []
    return [*lines, "", *filter(None, [planned["memory"]]), *(f"Not checked: {what}." for what in planned["unchecked"])]


def _own_replicas(planned: dict[str, Any]) -> list[str]:
    env = VLLM_ENV
    advice = ["Start your replicas so, on a private network, with the run folder at the same path on each:"]
    if planned["recipe"]["transport"] == "direct":
        env = VLLM_ENV | {"PYTHONPATH": "FOLDER"}
        advice = [
            f"Copy {RECEIVER_FILE} into a FOLDER on each replica's machine.",
            f"Export {SECRET_ENV} there and here, with the same secret, such as one from `openssl rand -hex 16`.",
            "Then start your replicas so, on a private network. They need not see the run folder.",
        ]
    return ["", *advice, *(_shell(env, command) for command in planned["own_replicas"])]


def _jobs(planned: dict[str, Any]) -> list[str]:
    lines = ["Jobs, in the order they start. `lorasync run` fills in USER and LAUNCH, and first uploads the code."]
    if planned["recipe"]["transport"] == "direct":
        lines.append(f"It also draws a new {SECRET_ENV} for each launch.")
    for job in planned["jobs"]:
        lines += ["", f"{job['name']}: {job['flavor']}, ${job['price_usd']:.2f} an hour", f"  {job['cli']}"]
    lines += ["", "How this differs from the published set-up:", *(f"  - {line}" for line in planned["differences"])]
    lines += ["", *(f"Not checked: {what}." for what in planned["unchecked"])]
    source = "your expected_step_s"
    if planned["paced_by"]:
        source = f"modelled: {planned['paced_by']}'s pace, scaled to this model, length, batch and hardware"
    return [*lines, "", f"A step:   {planned['cost']['step_s']:.3g} s ({source})", *describe_cost(planned["cost"])]


def describe_cost(cost: dict[str, Any]) -> list[str]:
    lines = [
        f"Per hour: ${cost['per_hour_usd']:.2f} (published prices)",
        f"Expected: ${cost['expected_usd']:.2f} for {cost['expected_minutes']} minutes, start-up included (modelled)",
        f"At worst: ${cost['worst_usd']:.2f}, since max_cost_usd ends every Job at {cost['timeout_s'] // 60} minutes",
    ]
    if cost["expected_usd"] > cost["worst_usd"]:
        lines.append("Warning: the cap will probably end this run before its last step.")
    return lines
