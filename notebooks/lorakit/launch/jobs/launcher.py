"""Starts a run on Jobs, follows it and brings it home. Nothing here has to stay alive for the run to end well."""

import contextlib
import json
import os
import re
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

from ... import runfolder
from ...errors import InputError, RunError
from ...recipe import Recipe
from ..prepare import check_same_inputs, check_same_recipe, going_on, prepare
from ..processes import handled
from ..task import Say
from . import shipping, watchdog
from .cost import PRICES, Cost, estimate, slowest_rollout_s
from .hardware import unchecked
from .hub import Hub, HubError, active, name_of, obituary
from .specs import RUN_LABEL, JobSpec, Launch, job_specs, run_name, tracker_keys
from .storage import Bucket
from .watchdog import ENDED, LAUNCH_LABEL

Confirm = Callable[[str], bool]
_SAFETY = 2  # a rollout may take twice its modelled time


def run(recipe: Recipe, out: Path, *, confirm: Confirm, detach: bool, say: Say) -> None:
    estimate(recipe)  # refuses what needs no login to refuse
    hub = Hub(recipe.namespace, recipe.poll_s)
    launch = Launch(recipe, run_name(out), hub.namespace, secrets.token_hex(6))
    bucket = Bucket(hub, launch.bucket)
    bucket_run = f"{launch.bucket}/{launch.run_path}"
    trainer = _running_trainer(hub, launch.run)
    under_way = _run_under_way(bucket, launch, running=bool(trainer))
    if under_way:
        check_same_recipe(under_way["recipe"], recipe, bucket_run)
    prepared = prepare(recipe, out, say, start_over=True)
    if under_way:
        check_same_inputs(under_way, prepared, bucket_run)

    has_final, resumed = bucket.is_complete(f"{launch.run_path}/{runfolder.FINAL}"), None
    if under_way:
        resumed = going_on(under_way, recipe, _last_checkpoint(bucket, launch, under_way), has_final, bucket_run)

    if trainer:
        say(f"{launch.run} is already running: {trainer.url}")
        if under_way and Recipe(**under_way["recipe"]) != recipe:
            say("It keeps the settings that it was started with. To change them, stop it first.")
    elif resumed and has_final and runfolder.final_step(resumed) == recipe.steps:
        say("This run has already finished. To go on, raise steps.")
        if resumed != under_way:  # an attempt to go further is given up
            bucket.upload({f"{launch.run_path}/{runfolder.RUN}": json.dumps(resumed, indent=2).encode()})
    else:
        if unset := [name for name in tracker_keys(recipe) if not os.environ.get(name)]:
            raise InputError(f"trl.report_to needs {unset[0]} in your environment. The trainer gets it as a secret.")
        cost = estimate(recipe, PRICES | hub.prices())
        receipt = bucket.read_json(shipping.receipt_path(launch))
        for caution in cautions(hub, recipe) + not_rehearsed(receipt, recipe):
            say(caution)
        if not confirm(_offer(launch, cost, resuming=bool(under_way))):
            raise InputError("Nothing was started. Paid Jobs need a confirmation: --yes, or yes=True from Python.")
        # The question may have stood open for hours.
        if _running_trainer(hub, launch.run) or _run_under_way(bucket, launch, running=False) != under_way:
            raise RunError(f"{launch.run} has just been started from somewhere else.")
        say(f"Uploading to {launch.bucket}.")
        _ship(bucket, launch, out, resumed)
        trainer = _start(hub, launch, job_specs(launch, cost), say)
    if trainer and detach:
        say(f"See `{_command('status', launch)}`, and end it with `{_command('stop', launch)}`.")
        say("The same command again, without --detach, follows the run and downloads it.")
        return
    ending = _follow(hub, launch, trainer, say) if trainer else ""
    download(bucket, launch.run, out)
    if not runfolder.is_finished(out):
        raise RunError(f"{ending}\nNo Job is left running. The same command again resumes from the last checkpoint.")


def download(bucket: Bucket, run: str, out: Path, checkpoints: bool = False) -> None:
    """Copy a run's records and final adapter out of the bucket."""
    folder = f"runs/{run}"
    stored = bucket.read_json(f"{folder}/{runfolder.RUN}")
    if not stored:
        raise InputError(f"The bucket {bucket.id} holds no run named {run}.")
    if (out / runfolder.RUN).exists():
        check_same_recipe(runfolder.read_run(out)["recipe"], Recipe(**stored["recipe"]), out)
    elif out.exists() and any(out.iterdir()):
        raise InputError(f"{out} already holds something that is not a run. Choose a new or empty folder.")
    skipped = (".", "/", f"{runfolder.MODEL}/", *(() if checkpoints else ("checkpoint-",)))
    names = {*bucket.files(folder), runfolder.RUN, runfolder.METRICS, runfolder.EVAL}
    for adapter in (runfolder.FINAL, runfolder.BEST):  # a listing may be behind
        manifest = bucket.read_json(f"{folder}/{adapter}/{runfolder.MANIFEST}") or {}
        names |= {f"{adapter}/{name}" for name in [*manifest, runfolder.MANIFEST]}
    wanted = {f"{folder}/{n}": out / n for n in names if not n.startswith(skipped) and ".." not in Path(n).parts}
    bucket.download({path: wanted[path] for path in bucket.sizes(list(wanted))})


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


def _run_under_way(bucket: Bucket, launch: Launch, running: bool) -> dict[str, Any] | None:
    """The bucket's run.json, if that run is running or has trained a step. Any other may be replaced."""
    stored = bucket.read_json(f"{launch.run_path}/{runfolder.RUN}")
    if not stored or running:
        return stored
    has_metrics = any(bucket.sizes([f"{launch.run_path}/{runfolder.METRICS}"]).values())
    has_weights = any(name.startswith(("checkpoint-", runfolder.FINAL)) for name in bucket.files(launch.run_path))
    return stored if has_metrics or has_weights else None


def _last_checkpoint(bucket: Bucket, launch: Launch, run: dict[str, Any]) -> int:
    """Its step. The one of the run's end is looked for by name too, since a listing may be behind."""
    listed = (re.match(r"checkpoint-(\d+)/", name) for name in bucket.files(launch.run_path))
    steps = sorted({runfolder.final_step(run), *(int(found[1]) for found in listed if found)}, reverse=True)
    return next((step for step in steps if bucket.is_complete(f"{launch.run_path}/checkpoint-{step}")), 0)


def _ship(bucket: Bucket, launch: Launch, out: Path, resumed: dict[str, Any] | None) -> None:
    bucket.create()
    run_json = f"{launch.run_path}/{runfolder.RUN}"
    if resumed:
        bucket.upload(shipping.code_files(launch) | {run_json: json.dumps(resumed, indent=2).encode()})
        return
    if bucket.sizes([run_json]):  # it never trained, and its model or its scores must not pass for this run's
        stale = [name for name in bucket.files(launch.run_path) if not name.startswith((runfolder.RUN, "logs/"))]
        bucket.delete([f"{launch.run_path}/{name}" for name in stale])
    bucket.upload(shipping.code_files(launch) | shipping.input_files(launch, out))
    bucket.upload({run_json: out / runfolder.RUN})  # last, since it is what says that the inputs are there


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
