"""Rehearses a recipe on CPU Jobs: everything that its launch needs but the GPUs, for a cent or two."""

import functools
import json
import math
import secrets
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import JobInfo

from ..errors import InputError, RunError
from ..recipe import Recipe
from ..task.lengths import Say
from ..vllm_flags import flags
from . import home
from .jobs import probe, shipping
from .jobs.cost import BILLING_STEP_S, EXPOSED_PORT, PRICES, WATCHDOG_FLAVOR, estimate, slowest_rollout_s
from .jobs.hub import TRIES, Hub, obituary, url_of
from .jobs.offer import cautions, not_rehearsed
from .jobs.specs import CHECKING, MOUNT, PASSED, PORT, VLLM_IMAGE, JobSpec, Launch, rehearsal_command
from .jobs.storage import Bucket
from .jobs.watchdog import ENDED, LAUNCH_LABEL
from .on_jobs import Confirm
from .prepare import prepare

TIMEOUT_S = 600
REHEARSAL_TIMEOUT_S = 1800  # pulling the vLLM image may count toward it
LONGEST_REQUEST_S = 600  # TRL's request_timeout
SLOW_MOUNT_S = 15


def doctor(recipe: Recipe, *, confirm: Confirm, say: Say) -> dict[str, Any]:
    """Raises if a check fails, once the others are judged too. Returns what the probe measured."""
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
    at_most = _worst_usd(specs, prices[WATCHDOG_FLAVOR])
    if not confirm(f"Create the private bucket {bucket.id} and start three CPU Jobs, for at most ${at_most:.2f}."):
        raise InputError("The bucket, gateway and image were not checked. They need a confirmation, or --yes.")
    bucket.create()
    try:
        with tempfile.TemporaryDirectory() as folder:
            run = prepare(recipe, Path(folder), say)
            run.update(id=launch.run)
            bucket.upload(shipping.code_files(launch))
            home.send(bucket, run)
        say(f"{PASSED}bucket: {bucket.id} is private and takes uploads")
        rehearsal = hub.submit(specs["rehearsal"])
        say(f"Started the rehearsal in {VLLM_IMAGE}, which takes some minutes: {rehearsal.url}")
        try:
            result = _probe(hub, specs["reader"], specs["writer"])
            failures = _judge_probe(result, recipe, say)
        except RunError as error:
            failures = [f"the probe of the mount and the gateway. {error}"]
        failures += _judge_rehearsal(hub, _wait(hub, rehearsal, specs["rehearsal"]), say)
    finally:
        hub.cancel({LAUNCH_LABEL: launch.id})
        for path in (launch.run_path, launch.code_path):
            bucket.delete([f"{path}/{name}" for name in bucket.files(path)])
    if failures:
        raise RunError("\n".join(f"This check failed: {failure}" for failure in failures))
    bucket.upload({shipping.receipt_path(launch): json.dumps(result).encode()})
    say("Every check has passed. None of them used a GPU: `smoke` is the cheapest run that does.")
    return result


def _worst_usd(specs: dict[str, JobSpec], usd_per_hour: float) -> float:
    hours = {name: (spec.timeout_s + BILLING_STEP_S) / 3600 for name, spec in specs.items()}
    usd = usd_per_hour * sum(hours.values()) + EXPOSED_PORT * hours["reader"]
    return math.ceil(100 * usd) / 100


def _specs(launch: Launch) -> dict[str, JobSpec]:
    recipe = launch.recipe
    # Twice the modelled time, and by default three minutes at least, so that the result serves every preset.
    wanted_s = max(2 * slowest_rollout_s(recipe), 18 * recipe.poll_s)
    hold_s = math.ceil(min(wanted_s, LONGEST_REQUEST_S))
    program = ["python3", "-uB", f"{MOUNT}/{launch.code_path}/probe.py", f"{MOUNT}/{launch.run_path}"]
    probe_job = functools.partial(launch.job, env=launch.receiver_env, needs_receiver_secret=True)
    writer = probe_job(
        "writer",
        command=program + flags(hold_s=hold_s),
        timeout_s=TIMEOUT_S + hold_s,
        writes=True,
        needs_token=True,
    )
    reader = probe_job(
        "reader",
        command=program + flags(host="0.0.0.0", port=PORT),
        timeout_s=writer.scheduling_timeout_s + writer.timeout_s,
        expose=[PORT],
    )
    rehearsal = launch.job(
        "rehearsal",
        VLLM_IMAGE,
        command=rehearsal_command(launch),
        timeout_s=REHEARSAL_TIMEOUT_S,
        needs_token=True,
    )
    return {spec.name: spec for spec in (rehearsal, reader, writer)}


def _probe(hub: Hub, reader_spec: JobSpec, writer_spec: JobSpec) -> dict[str, Any]:
    reader = _wait(hub, hub.submit(reader_spec), reader_spec)
    if not url_of(reader):
        raise RunError(obituary(reader, hub.log_so_far(reader)))
    target = flags(reader=url_of(reader), reader_job=f"{hub.namespace}/{reader.id}")
    writer = hub.submit(replace(writer_spec, command=writer_spec.command + target))
    writer = _wait(hub, writer, writer_spec)
    for line in (log := _log_with(hub, writer, probe.RESULT)):
        if line.startswith(probe.RESULT):
            return json.loads(line.removeprefix(probe.RESULT)) | {"log": writer.url}
    raise RunError(obituary(writer, log))


def _judge_probe(result: dict[str, Any], recipe: Recipe, say: Say) -> list[str]:
    """Says what has passed, and returns what has not."""
    failures = []

    def check(passed: bool, claim: str, cause: str) -> None:
        if passed:
            say(f"{PASSED}{claim}")
        else:
            failures.append(f"{claim}. {cause}. See {result['log']}")

    check(result["reached"], "gateway: one Job reaches another's port with the token", "It never answered")
    check(result["without_token"] != 200, "gateway: the port is closed without the token", "It answered")
    held_s, needed_s = result["held_s"], slowest_rollout_s(recipe)
    check(
        held_s > needed_s or result["held_status"] == 200,
        f"gateway: a request may stay silent for {held_s:.0f} s, and the slowest rollout takes about {needed_s:.0f}",
        f"It was cut then, with status {result['held_status'] or 'none'}. Long rollouts would be drawn again, which "
        "favours short replies. Lower max_tokens or in_flight, or choose faster replicas",
    )
    for warning in not_rehearsed(result, recipe) if held_s > needed_s else []:
        say(warning)
    check(not result["replace_error"], "mount: a file can be replaced by rename", result["replace_error"])
    cause = f"The Hub answered {result['cancel']}"
    check(200 <= result["cancel"] < 300, "permissions: a Job can cancel another, as the watchdog must", cause)
    delay_s = result["delay_s"]
    check(delay_s is not None, "mount: a folder that one Job renames into place appears in another", "It never did")
    if delay_s is not None:
        slow = " That is slow, and every sync through it will wait as long." if delay_s > SLOW_MOUNT_S else ""
        say(f"{PASSED}transport=bucket: a mount delay of {delay_s} s for 4.6 MB.{slow}")
    if result["direct_error"] and recipe.transport == "bucket":
        say(f"Warning: transport=direct would not work here. {result['direct_error']}.")
    else:
        took = "4.6 MB pass the gateway" + ("" if result["direct_error"] else f" in {result['direct_s']} s")
        check(not result["direct_error"], f"transport=direct: {took}", f"{result['direct_error']}. Use the bucket")
    return failures


def _judge_rehearsal(hub: Hub, job: JobInfo, say: Say) -> list[str]:
    check = "starting the image"
    since: list[str] = []  # what was written since that check began
    for line in _log_with(hub, job, CHECKING):
        if line.startswith(CHECKING):
            check, since = line.removeprefix(CHECKING), []
        elif line.startswith(PASSED):
            say(line)
        else:
            since.append(line)
    return [] if job.status.stage == "COMPLETED" else [f"{check}. {obituary(job, since)}"]


def _wait(hub: Hub, job: JobInfo, spec: JobSpec) -> JobInfo:
    """Until it serves, has ended, or should have."""
    deadline = time.monotonic() + spec.scheduling_timeout_s + spec.timeout_s
    while True:
        job = hub.inspect(job)
        if url_of(job) or job.status.stage in ENDED or time.monotonic() > deadline:
            return job
        time.sleep(hub.poll_s / 2)


def _log_with(hub: Hub, job: JobInfo, start: str) -> list[str]:
    """The Hub's copy of a log can be behind a Job that has only just ended."""
    for _ in range(TRIES):
        log = hub.log_so_far(job)
        if any(line.startswith(start) for line in log):
            break
        time.sleep(hub.poll_s / 2)
    return log
