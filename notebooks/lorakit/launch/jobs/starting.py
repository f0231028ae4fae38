"""Submits a launch's Jobs in an order that leaves no GPU unwatched."""

import time
from collections.abc import Callable

from huggingface_hub import JobInfo

from ...errors import RunError
from . import watchdog
from .hub import Hub, active, name_of, obituary
from .specs import RUN_LABEL, JobSpec, Launch
from .watchdog import ENDED, LAUNCH_LABEL


def running_trainer(hub: Hub, run: str) -> JobInfo | None:
    return next((job for job in active(hub.jobs({RUN_LABEL: run})) if name_of(job) == "trainer"), None)


def start_jobs(hub: Hub, launch: Launch, specs: list[JobSpec], say: Callable[[str], object]) -> JobInfo:
    guard_spec, *paid = specs
    guard = None
    try:
        say("Starting the watchdog. No GPU is requested until it is watching.")
        guard = _watching(hub, hub.submit(guard_spec), launch.recipe.scheduling_timeout_s)
        if running_trainer(hub, launch.run):
            raise RunError(f"{launch.run} has just been started from somewhere else.")
        for spec in paid:
            _still_watching(hub, guard)  # this machine may have slept, and the watchdog given up
            job = hub.submit(spec)
            say(f"Started {spec.name}: {job.url}")
        _still_watching(hub, guard)
    except BaseException:
        say("The launch did not finish. Stopping its Jobs.")
        # A working watchdog stays for a few minutes: a Job whose reply was lost may yet appear.
        hub.cancel({LAUNCH_LABEL: launch.id}, spare=["watchdog"] if guard else [])
        raise
    return job


def _still_watching(hub: Hub, guard: JobInfo) -> None:
    if (guard := hub.inspect(guard)).status.stage in ENDED:
        raise RunError(obituary(guard, hub.log_so_far(guard)))


def _watching(hub: Hub, guard: JobInfo, timeout_s: float) -> JobInfo:
    deadline = time.monotonic() + timeout_s
    while not _is_watching(hub, guard):
        _still_watching(hub, guard)
        if time.monotonic() > deadline:
            raise RunError(f"The watchdog was not watching after {timeout_s:g} s: {guard.url}")
        time.sleep(hub.poll_s / 2)
    return guard


def _is_watching(hub: Hub, guard: JobInfo) -> bool:
    """It runs on the standard library and mounts the bucket read-only, so its log is its only way to say so."""
    if hub.inspect(guard).status.stage != "RUNNING":
        return False
    return watchdog.READY in "".join(hub.log_so_far(guard))
