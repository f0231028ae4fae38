"""Starts a run on Jobs, follows it and brings it home. Nothing here has to stay alive for the run to end well."""

import contextlib
import os
import secrets
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import JobInfo

from .. import runfolder
from ..errors import InputError, RunError
from ..keys import Is, Recipe, keys_that
from ..runfolder import RunFolder
from ..task.lengths import Say
from . import home, lock, resume
from .jobs import shipping, watchdog
from .jobs.cost import PRICES, Cost, estimate, slowest_rollout_s
from .jobs.hardware import unchecked
from .jobs.hub import Hub, HubError, active, name_of, obituary
from .jobs.specs import RUN_LABEL, JobSpec, Launch, job_specs, tracker_keys
from .jobs.storage import Bucket
from .jobs.watchdog import ENDED, LAUNCH_LABEL
from .prepare import carry_out
from .processes import handled
from .resume import Next

Confirm = Callable[[str], bool]
_SAFETY = 2  # a rollout may take twice its modelled time


def run(recipe: Recipe, out: Path, *, confirm: Confirm, detach: bool, say: Say) -> None:
    estimate(recipe)  # refuses what needs no login to refuse
    hub, folder = Hub(recipe.namespace, recipe.poll_s), RunFolder(out)
    with lock.only_user_of(out):
        trainer = _running_trainer(hub, folder.id) if folder.exists else None
        if trainer:
            _join(recipe, folder, trainer, say)
        else:
            trainer = _start_or_resume(hub, recipe, folder, confirm, say)
    if not trainer:
        return
    launch = _launch_of(hub, folder)
    if detach:
        say(f"See `{_command('status', launch)}`, and end it with `{_command('stop', launch)}`.")
        say("The same command again, without --detach, follows the run and downloads it.")
        return

    ending = _follow(hub, launch, trainer, say)
    if not folder.exists:
        raise RunError(f"{folder} was moved or deleted. To fetch the run, give its new place as --out.")
    with lock.only_user_of(out):
        home.fetch(Bucket(hub, launch.bucket), launch.run, folder)
    if not folder.is_finished:
        raise RunError(f"{ending}\nNo Job is left running. The same command again resumes from the last checkpoint.")


def _join(recipe: Recipe, run: RunFolder, trainer: JobInfo, say: Say) -> None:
    resume.check_same_run(recipe, run)
    say(f"{run.id} is already running: {trainer.url}")
    stored = run.recipe
    if any(getattr(stored, key) != getattr(recipe, key) for key in keys_that(Is.FREE) | {"steps"}):
        say("It keeps the settings that it was started with. To change them, stop it first.")


def _start_or_resume(hub: Hub, recipe: Recipe, run: RunFolder, confirm: Confirm, say: Say) -> JobInfo | None:
    """The trainer's Job, or None if the run has finished."""
    if run.exists:
        its_bucket = Bucket(hub, _launch_of(hub, run).bucket)
        decision = home.decide(its_bucket, recipe, run, say)
    else:
        decision = resume.decide(recipe, run, say)
    if decision.next is Next.NOTHING:
        say(resume.ALREADY_FINISHED)
        return None
    recipe = decision.recipe
    if unset := [name for name in tracker_keys(recipe) if not os.environ.get(name)]:
        raise InputError(f"trl.report_to needs {unset[0]} in your environment. The trainer gets it as a secret.")
    if decision.next is Next.START:
        carry_out(decision, run, say)  # its checks come before the question

    launch = Launch(recipe.with_copies(run.recipe.copies), run.id, hub.namespace, secrets.token_hex(6))
    bucket = Bucket(hub, launch.bucket)
    cost = estimate(launch.recipe, PRICES | hub.prices())
    receipt = bucket.read_json(shipping.receipt_path(launch))
    for caution in cautions(hub, launch.recipe) + not_rehearsed(receipt, launch.recipe):
        say(caution)
    run_json = f"{launch.run_path}/{runfolder.RUN}"
    before_asking = bucket.read_json(run_json)
    if not confirm(_offer(launch, cost, resuming=run.has_trained)):
        raise InputError("Nothing was started. Paid Jobs need a confirmation: --yes, or yes=True from Python.")
    # The question may have stood open for hours, and a copy of the folder is the same run.
    if _running_trainer(hub, launch.run) or bucket.read_json(run_json) != before_asking:
        raise RunError(f"{launch.run} has just been started from somewhere else.")

    if decision.next is Next.RESUME:
        carry_out(decision, run, say)
    say(f"Uploading to {launch.bucket}.")
    bucket.create()
    bucket.upload(shipping.code_files(launch))
    home.send(bucket, run)
    return _start(hub, launch, job_specs(launch, cost), say)


def _launch_of(hub: Hub, run: RunFolder) -> Launch:
    """For its names alone, which every launch of the run shares."""
    return Launch(run.recipe, run.id, hub.namespace, id="")


def cautions(hub: Hub, recipe: Recipe) -> list[str]:
    """What to know of the hardware before paying for it."""
    lines = [f"Not checked: {what}." for what in unchecked(recipe)]
    minutes = recipe.scheduling_timeout_s / 60
    for flavor in dict.fromkeys([recipe.trainer_flavor, recipe.replica_flavor]):
        if (state := hub.availability().get(flavor)) in ("low", "not_available"):
            risk = f"A Job may wait {minutes:.3g} minutes for it and be cancelled, while those that started are billed"
            lines.append(f"Warning: the Hub lists {flavor} as {state}. {risk}.")
    return lines


def not_rehearsed(receipt: dict[str, Any] | None, recipe: Recipe) -> list[str]:
    """One `doctor` serves every recipe with the same code and pins, but another may need longer requests."""
    if not receipt:
        return ["Warning: no `doctor` has passed for this code and these pins. It finds most failures for cents."]
    if receipt["held_s"] >= _SAFETY * (needed_s := slowest_rollout_s(recipe)):
        return []
    seen = "was seen to hold a request for" if receipt["held_status"] == 200 else "cut a request after"
    return [
        f"Warning: the gateway {seen} {receipt['held_s']:.0f} s, and this recipe's slowest rollout takes about "
        f"{needed_s:.0f} (modelled). One that is cut is drawn again, which favours short replies."
    ]


def _command(name: str, launch: Launch) -> str:
    """A command about this run that works as typed, in any directory."""
    namespace = ["--namespace", launch.namespace] if launch.recipe.namespace else []
    run = ["--", launch.run] if launch.run.startswith("-") else [launch.run]
    return shlex.join(["lorasync", name, *namespace, *run])


def _offer(launch: Launch, cost: Cost, resuming: bool) -> str:
    recipe = launch.recipe
    return (
        f"{'Resume' if resuming else 'Start'} {launch.run} as {launch.namespace}: a trainer on {recipe.trainer_flavor} "
        f"and {recipe.replicas} replicas on {recipe.replica_flavor}, at ${cost.per_hour_usd:.2f} an hour.\n"
        f"A whole run is expected to take {cost.expected_minutes} minutes and cost ${cost.expected_usd:.2f} "
        "(modelled). "
        f"This launch is cut off after {cost.timeout_s // 60} minutes, so it costs at most ${cost.worst_usd:.2f}."
    )


def _running_trainer(hub: Hub, run: str) -> JobInfo | None:
    return next((job for job in active(hub.jobs({RUN_LABEL: run})) if name_of(job) == "trainer"), None)


def _start(hub: Hub, launch: Launch, specs: list[JobSpec], say: Say) -> JobInfo:
    guard_spec, *paid = specs
    guard = None
    try:
        say("Starting the watchdog. No GPU is requested until it is watching.")
        guard = _watching(hub, hub.submit(guard_spec), launch.recipe.scheduling_timeout_s)
        if _running_trainer(hub, launch.run):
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
    while not (hub.inspect(guard).status.stage == "RUNNING" and watchdog.READY in "".join(hub.log_so_far(guard))):
        _still_watching(hub, guard)
        if time.monotonic() > deadline:
            raise RunError(f"The watchdog was not watching after {timeout_s:g} s: {guard.url}")
        time.sleep(hub.poll_s / 2)
    return guard


def _follow(hub: Hub, launch: Launch, trainer: JobInfo, say: Say) -> str:
    """Stream the trainer's log, and return how it ended. Its stage says when that is, because log streams drop."""
    labels = {LAUNCH_LABEL: (trainer.labels or {})[LAUNCH_LABEL]}  # an earlier launch's, if this one only follows
    over, shown = threading.Event(), []

    def show(line: str) -> None:
        if not over.is_set():
            shown.append(line)
            say(line)

    farewell = f"The run goes on. `{_command('stop', launch)}` ends it."
    try:
        with handled(lambda *_: sys.exit(farewell), signal.SIGTERM):  # a laptop that shuts down is no Ctrl-C
            say("The run no longer needs this machine. Ctrl-C stops its Jobs; closing the terminal does not.")
            threading.Thread(target=hub.stream_log, args=(trainer, show, over), daemon=True).start()
            _until_ended(hub, trainer, say)
    except KeyboardInterrupt:
        say("Stopping the Jobs. The same command again resumes from the last checkpoint.")
        hub.cancel(labels)
        raise
    finally:
        over.set()
    hub.cancel(labels)
    with contextlib.suppress(HubError):
        for line in hub.log_so_far(trainer)[len(shown) :]:  # a stream that dropped may not have come back yet
            say(line)
    return _post_mortem(hub, hub.jobs(labels))


def _until_ended(hub: Hub, job: JobInfo, say: Say) -> None:
    while job.status.stage not in ENDED:
        time.sleep(hub.poll_s)
        try:
            job = hub.inspect(job)
        except HubError as error:  # losing the network is no reason to lose the run
            if not error.may_pass:
                raise
            say("The Hub cannot be reached. The run goes on without this machine.")


def _post_mortem(hub: Hub, jobs: list[JobInfo]) -> str:
    lines = []
    for job in jobs:
        with contextlib.suppress(HubError):
            if name_of(job) == "watchdog":
                lines += [f"The watchdog said: {line}" for line in hub.log_so_far(job) if line.startswith("Stopping")]
            elif name_of(job) == "trainer" or job.status.stage != "CANCELED":  # vLLM exits with 0 after a crash
                lines.append(obituary(job, hub.log_so_far(job)))
    return "\n".join(lines)
