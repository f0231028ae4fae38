"""Rehearses a recipe on CPU Jobs: everything that its launch needs but the GPUs, for a cent or two."""

import json
import math
import secrets
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import JobInfo

from ... import runfolder
from ...errors import InputError, RunError
from ...recipe import Recipe
from ..prepare import prepare
from ..services import flags
from ..task import Say
from . import probe, shipping
from .cost import BILLING_STEP_S, EXPOSED_PORT, PRICES, WATCHDOG_FLAVOR, estimate, slowest_rollout_s
from .hub import TRIES, Hub, name_of, url_of
from .launcher import Confirm, cautions
from .specs import CHECKING, MOUNT, PASSED, PORT, PYTHON_IMAGE, VLLM_IMAGE, JobSpec, Launch, rehearsal_command
from .storage import Bucket
from .watchdog import ENDED, LAUNCH_LABEL

TIMEOUT_S = 600
REHEARSAL_TIMEOUT_S = 1800  # pulling the vLLM image may count toward it
LONGEST_REQUEST_S = 600  # TRL's request_timeout
SLOW_MOUNT_S = 15
LOG_LINES_SHOWN = 30


def doctor(recipe: Recipe, *, confirm: Confirm, say: Say) -> dict[str, Any]:
    """Raises at the first check that fails. Returns what the probe measured."""
    hub = Hub(poll_s=recipe.poll_s)
    hub.namespace = recipe.namespace or hub.namespace
    say(f"{PASSED}login: {hub.user['name']}")
    if hub.user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError("The token is read-only. Jobs and buckets need one that can write.")
    prices = PRICES | hub.prices()
    say(f"{PASSED}hardware: the recipe costs ${estimate(recipe, prices).per_hour_usd:.2f} an hour today")
    for caution in cautions(hub, recipe):
        say(caution)

    launch_id = secrets.token_hex(6)
    launch = Launch(recipe, f"doctor-{launch_id}", hub.namespace, launch_id)
    bucket, specs = Bucket(hub, launch.bucket), _specs(launch)
    cents = math.ceil(100 * sum(_worst_usd(spec, prices[spec.flavor]) for spec in specs.values()))
    if not confirm(f"Create the private bucket {bucket.id} and start three CPU Jobs, for at most ${cents / 100:.2f}."):
        raise InputError("The bucket, gateway and image were not checked. They need a confirmation, or --yes.")
    bucket.create()
    try:
        with tempfile.TemporaryDirectory() as folder:
            prepare(recipe, out := Path(folder), say)
            files = shipping.code_files(launch) | shipping.input_files(launch, out)
            bucket.upload(files | {f"{launch.run_path}/{runfolder.RUN}": out / runfolder.RUN})
        say(f"{PASSED}bucket: {bucket.id} is private and takes uploads")
        rehearsal = hub.submit(specs["rehearsal"])
        say(f"Started the rehearsal in {VLLM_IMAGE}, which takes some minutes: {rehearsal.url}")
        result = _probe(hub, specs["reader"], specs["writer"])
        _judge_probe(result, recipe, say)
        _judge_rehearsal(hub, _wait(hub, rehearsal, specs["rehearsal"], _has_ended), say)
    finally:
        hub.cancel({LAUNCH_LABEL: launch.id})
        for path in (launch.run_path, launch.code_path):
            bucket.delete([f"{path}/{name}" for name in bucket.files(path)])
    bucket.upload({shipping.receipt_path(launch): json.dumps(result).encode()})
    say("Every check has passed. None of them used a GPU: `smoke` is the cheapest run that does.")
    return result


def _specs(launch: Launch) -> dict[str, JobSpec]:
    recipe = launch.recipe
    # Twice the modelled time, since it is only modelled, and 30 s for a slow sync's pause.
    hold_s = math.ceil(min(2 * slowest_rollout_s(recipe) + 3 * recipe.poll_s, LONGEST_REQUEST_S))
    command = ["python3", "-uB", f"{MOUNT}/{launch.code_path}/probe.py", f"{MOUNT}/{launch.run_path}"]
    small = {
        "image": PYTHON_IMAGE,
        "flavor": WATCHDOG_FLAVOR,
        "env": launch.receiver_env,
        "needs_receiver_secret": True,
    }
    writer = launch.job(
        "writer",
        command=command + flags(hold_s=hold_s),
        timeout_s=TIMEOUT_S + hold_s,
        writes=True,
        needs_token=True,
        **small,
    )
    reader = launch.job(
        "reader",
        command=command + flags(host="0.0.0.0", port=PORT),
        timeout_s=writer.scheduling_timeout_s + writer.timeout_s,
        expose=[PORT],
        **small,
    )
    rehearsal = launch.job(
        "rehearsal",
        image=VLLM_IMAGE,
        flavor=WATCHDOG_FLAVOR,
        command=rehearsal_command(launch),
        timeout_s=REHEARSAL_TIMEOUT_S,
        env=launch.receiver_env,
        needs_token=True,
    )
    return {spec.name: spec for spec in (rehearsal, reader, writer)}


def _worst_usd(spec: JobSpec, price: float) -> float:
    per_hour = price + (EXPOSED_PORT if spec.expose else 0)
    return per_hour * (spec.timeout_s + BILLING_STEP_S) / 3600


def _probe(hub: Hub, reader_spec: JobSpec, writer_spec: JobSpec) -> dict[str, Any]:
    reader = _wait(hub, hub.submit(reader_spec), reader_spec, lambda job: bool(url_of(job)))
    target = flags(reader=url_of(reader), reader_job=f"{hub.namespace}/{reader.id}")
    writer = hub.submit(replace(writer_spec, command=writer_spec.command + target))
    writer = _wait(hub, writer, writer_spec, lambda job: job.status.stage == "COMPLETED")
    for line in _log_with(hub, writer, probe.RESULT):
        if line.startswith(probe.RESULT):
            return json.loads(line.removeprefix(probe.RESULT)) | {"log": writer.url}
    raise RunError(f"The probe finished, but its log has no result: {writer.url}")


def _judge_probe(result: dict[str, Any], recipe: Recipe, say: Say) -> None:
    def check(passed: bool, claim: str, cause: str) -> None:
        if not passed:
            raise RunError(f"This check failed: {claim}. {cause}.\nThe probe saw {result}.")
        say(f"{PASSED}{claim}")

    check(result["reached"], "gateway: one Job reaches another's port with the token", "It never answered")
    check(result["without_token"] != 200, "gateway: the port is closed without the token", "It answered")
    ending = f"status {result['held_status']}" if result["held_status"] else "no reply"
    check(
        result["held_status"] == 200,
        f"gateway: a request may stay silent for {result['hold_s']:g} s, longer than the slowest rollout",
        f"It was cut after {result['held_s']} s with {ending}. Long rollouts would be drawn again, which favours "
        "short replies. Lower max_tokens or in_flight, or choose faster replicas",
    )
    arrived = result["delay_s"] is not None
    check(arrived, "mount: a folder that one Job renames into place appears in another", "It never appeared")
    check(not result["replace_error"], "mount: a file can be replaced by rename", result["replace_error"])
    cause = f"The Hub answered {result['cancel']}"
    check(200 <= result["cancel"] < 300, "permissions: a Job can cancel another, as the watchdog must", cause)
    slow = result["delay_s"] > SLOW_MOUNT_S and recipe.transport == "bucket"
    warning = " That is slow, and every sync will wait as long." if slow else ""
    say(f"{PASSED}transport=bucket: a mount delay of {result['delay_s']} s for 4.6 MB.{warning}")
    if result["direct_error"] and recipe.transport == "bucket":
        say(f"Warning: transport=direct would not work here. {result['direct_error']}.")
    else:
        took = "4.6 MB pass the gateway" + ("" if result["direct_error"] else f" in {result['direct_s']} s")
        check(not result["direct_error"], f"transport=direct: {took}", f"{result['direct_error']}. Use the bucket")


def _judge_rehearsal(hub: Hub, job: JobInfo, say: Say) -> None:
    check = "starting the image"
    since: list[str] = []  # what was written since that check began
    for line in _log_with(hub, job, CHECKING):
        if line.startswith(CHECKING):
            check, since = line.removeprefix(CHECKING), []
        elif line.startswith(PASSED):
            say(line)
        else:
            since.append(line)
    if job.status.stage != "COMPLETED":
        raise RunError(f"This check failed: {check}. {_obituary(job, since)}")


def _has_ended(job: JobInfo) -> bool:
    return job.status.stage in ENDED


def _wait(hub: Hub, job: JobInfo, spec: JobSpec, ready: Callable[[JobInfo], bool]) -> JobInfo:
    deadline = time.monotonic() + spec.scheduling_timeout_s + spec.timeout_s
    while not ready(job := hub.inspect(job)):
        if _has_ended(job) or time.monotonic() > deadline:
            raise RunError(_obituary(job, hub.log_so_far(job)))
        time.sleep(hub.poll_s / 2)
    return job


def _log_with(hub: Hub, job: JobInfo, start: str) -> list[str]:
    """The Hub's copy of a log can be behind a Job that has only just ended."""
    for _ in range(TRIES):
        log = hub.log_so_far(job)
        if any(line.startswith(start) for line in log):
            break
        time.sleep(hub.poll_s / 2)
    return log


def _obituary(job: JobInfo, log: list[str]) -> str:
    state = f"The {name_of(job)} Job is {job.status.stage} ({job.status.message or 'no message'}): {job.url}"
    return "\n".join([state, *(f"  | {line}" for line in log[-LOG_LINES_SHOWN:])])
