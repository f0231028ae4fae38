"""Tries everything a launch needs but the GPUs, for less than a cent."""

import json
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import JobInfo

from ...errors import InputError, RunError
from ...recipe import Recipe
from ..services import flags
from ..task import Say
from . import probe
from .cost import WATCHDOG_FLAVOR, estimate
from .hub import Hub, name_of
from .launcher import Confirm
from .specs import MOUNT, PORT, PYTHON_IMAGE, Launch
from .storage import Bucket
from .watchdog import ENDED, LAUNCH_LABEL

TIMEOUT_S = 600
SLOW_MOUNT_S = 15


def doctor(recipe: Recipe, *, confirm: Confirm, say: Say) -> dict[str, Any]:
    """Raises at the first check that fails. Returns what the probe measured."""
    hub = Hub(poll_s=recipe.poll_s)
    hub.namespace = recipe.namespace or hub.namespace
    say(f"ok  login: {hub.user['name']}")
    if hub.user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError("The token is read-only. Jobs and buckets need one that can write.")
    say(f"ok  hardware: the recipe costs ${estimate(recipe, hub.prices()).per_hour_usd:.2f} an hour today")
    if not confirm(
        f"Create the private bucket {hub.namespace}/{recipe.bucket} and start two CPU Jobs, for at most $0.01."
    ):
        raise InputError("The bucket, mount and gateway were not checked. They need a confirmation, or --yes.")

    launch = Launch(recipe, "doctor", hub.namespace, secrets.token_hex(6))
    bucket, folder = Bucket(hub, launch.bucket), f"doctor/{launch.id}"
    bucket.create()
    bucket.upload({f"{folder}/probe.py": Path(probe.__file__)})
    say(f"ok  bucket: {bucket.id} is private and takes uploads")
    try:
        result = _probe(hub, launch, f"{MOUNT}/{folder}")
    finally:
        hub.cancel({LAUNCH_LABEL: launch.id})
        bucket.delete([f"{folder}/{name}" for name in bucket.files(folder)] or [f"{folder}/probe.py"])

    checks = [
        (result["reached"], "gateway: one Job reaches another's port with the token"),
        (result["without_token"] != 200, "gateway: the port is closed without the token"),
        (result["delay_s"] is not None, "mount: a folder that one Job renames into place appears in another"),
        (200 <= result["cancel"] < 300, "permissions: a Job can cancel another, as the watchdog must"),
    ]
    for passed, claim in checks:
        if not passed:
            raise RunError(f"This check failed: {claim}. The probe saw {result}.")
        say(f"ok  {claim}")
    slow = " That is slow, and every sync will wait as long." if result["delay_s"] > SLOW_MOUNT_S else ""
    say(f"ok  mount delay: {result['delay_s']} s for 4.6 MB.{slow}")
    return result


def _probe(hub: Hub, launch: Launch, folder: str) -> dict[str, Any]:
    command = ["python3", "-u", f"{folder}/probe.py", folder]
    small = {"image": PYTHON_IMAGE, "flavor": WATCHDOG_FLAVOR, "timeout_s": TIMEOUT_S}
    listen = flags(host="0.0.0.0", port=PORT)
    reader = hub.submit(launch.job("reader", command=command + listen, expose=[PORT], **small))
    reader = _wait(hub, reader, lambda job: job.status.stage == "RUNNING" and bool(job.status.expose_urls))
    target = flags(reader=(reader.status.expose_urls or [])[0], reader_job=f"{hub.namespace}/{reader.id}")
    writer = hub.submit(launch.job("writer", command=command + target, writes=True, needs_token=True, **small))
    log = hub.log_so_far(_wait(hub, writer, lambda job: job.status.stage == "COMPLETED"))
    for line in log:
        if line.startswith(probe.RESULT):
            return json.loads(line.removeprefix(probe.RESULT))
    raise RunError(f"The probe finished, but its log has no result: {writer.url}")


def _wait(hub: Hub, job: JobInfo, ready: Callable[[JobInfo], bool]) -> JobInfo:
    deadline = time.monotonic() + TIMEOUT_S
    while not ready(job := hub.inspect(job)):
        if job.status.stage in ENDED or time.monotonic() > deadline:
            log = "\n".join(hub.log_so_far(job)[-10:])
            raise RunError(f"The probe's {name_of(job)} is {job.status.stage} ({job.status.message}): {job.url}\n{log}")
        time.sleep(hub.poll_s / 2)
    return job
