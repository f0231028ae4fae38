"""`lorasync plan`: what a recipe would start, and what it would cost. Needs no token, and works offline."""

import itertools
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lorasync.sync.checks import check_urls
from lorasync.sync.courier import RECEIVER_FILE
from lorasync.sync.receiver import SECRET_ENV

from ..devices import find_card, why_missing
from ..errors import InputError
from ..keys import Recipe
from ..runfolder import RunFolder, step_of
from ..runfolder.names import label_of
from ..task.own_files import own_files
from ..vllm_flags import VLLM_ENV, vllm_serve
from . import inputs
from .fleet import find_vllm
from .jobs.cost import PRICES, check_reaches_a_checkpoint, estimate, paced_by
from .jobs.differences import differences
from .jobs.hardware import unchecked
from .jobs.specs import Launch, job_specs
from .memory import A_SMALL_CARD, check_room, shares
from .services import Folders, Vllm, local_plan
from .task import check_trl_settings


def plan(recipe: Recipe, out: str | Path = "run") -> dict[str, Any]:
    """What `run` would start, as data. `describe` puts it into words."""
    check_trl_settings(recipe)
    details = _on_jobs(recipe, out) if recipe.backend == "jobs" else _on_this_machine(recipe, out)
    return {"recipe": recipe.model_dump(), **details}


def _on_jobs(recipe: Recipe, out: str | Path) -> dict[str, Any]:
    doubts = list(_unchecked_files(recipe))
    uploads = _uploads(recipe)
    cost, run = estimate(recipe), RunFolder(out)
    check_reaches_a_checkpoint(recipe, cost, done=step_of(run.last_checkpoint))
    if run.exists and run.has_trained:
        uploads.append(f"the records, adapters and last checkpoint of {run}, where the bucket lacks them")
    run_id = run.id if run.exists else f"{label_of(out)}-ID"
    specs = job_specs(Launch(recipe, run_id, recipe.namespace or "USER", "LAUNCH"), cost)
    live = "today's prices and free hardware, which `run` and `doctor` ask the Hub for"
    return {
        "jobs": [asdict(spec) | {"price_usd": PRICES[spec.flavor], "cli": spec.cli()} for spec in specs],
        "uploads": uploads,
        "differences": differences(recipe),
        "cost": asdict(cost),
        "paced_by": paced_by(recipe),
        "unchecked": [*unchecked(recipe), *doubts, live],
    }


def _uploads(recipe: Recipe) -> list[str]:
    """All that leaves this machine."""
    columns = "every column" if recipe.own_code else "the prompts and answers"
    lines = ["the recipe, and the code of lorasync and lorakit"]
    lines += [f"{columns} of {source}" for source in dict.fromkeys([recipe.dataset, recipe.eval_dataset]) if source]
    try:
        files = own_files(recipe).files | inputs.model_files(recipe)
    except SyntaxError as error:
        raise InputError(f"{error.filename} cannot run: {error}") from None
    if recipe.init_adapter:
        lines.append(f"the adapter's two files, from {recipe.init_adapter}")
    return lines + [str(file) for file in files.values()]


def _on_this_machine(recipe: Recipe, out: str | Path) -> dict[str, Any]:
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
        doubts.append(f"the device: {why_missing(recipe.device).rstrip('.')}")
    services = local_plan(recipe, Folders(Path(out), Path(out), Path("MIRRORS")), itertools.count(8000), vllm)
    own = [vllm_serve(recipe, index, recipe.model_source) for index in range(len(recipe.replica_urls))]
    return {
        "memory": memory,
        "unchecked": doubts,
        "services": list(map(asdict, services)),
        "own_replicas": own,
        "cost": {"per_hour_usd": 0},
    }


def _unchecked_files(recipe: Recipe) -> Iterator[str]:
    """Refuses a file that is missing."""
    for name, source in inputs.hub_names(recipe):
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
    lines = ["Jobs, in the order they start. `lorasync run` fills in USER, ID and LAUNCH."]
    if planned["recipe"]["transport"] == "direct":
        lines.append(f"It also draws a new {SECRET_ENV} for each launch.")
    for job in planned["jobs"]:
        lines += ["", f"{job['name']}: {job['flavor']}, ${job['price_usd']:.2f} an hour", f"  {job['cli']}"]
    lines += ["", "What leaves this machine, for your private bucket:", *(f"  - {line}" for line in planned["uploads"])]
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
