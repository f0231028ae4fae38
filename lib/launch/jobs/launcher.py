"""Starts a run on Jobs, follows it and brings it home. Nothing here has to stay alive for the run to end well."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import JobInfo

from ... import runfolder
from ...errors import InputError, RunError
from ...recipe import Recipe
from ..prepare import check_same_recipe, prepare
from ..task import Say
from . import shipping, watchdog
from .cost import PRICES, Cost, estimate
from .hub import Hub, HubError, active, name_of
from .specs import RUN_LABEL, JobSpec, Launch, job_specs, run_name
from .storage import Bucket
from .watchdog import ENDED, LAUNCH_LABEL

Confirm = Callable[[str], bool]


def run(recipe: Recipe, out: Path, *, confirm: Confirm, detach: bool, say: Say) -> None:
    estimate(recipe)  # refuses what needs no login to refuse
    hub = Hub(recipe.namespace, recipe.poll_s)
    launch = Launch(recipe, run_name(out), hub.namespace, secrets.token_hex(6))
    bucket = Bucket(hub, launch.bucket)
    stored = bucket.read_json(f"{launch.run_path}/{runfolder.RUN}")
    if stored:
        check_same_recipe(stored["recipe"], recipe, f"{launch.bucket}/{launch.run_path}")
    prepare(recipe, out, say)

    if trainer := _running_trainer(hub, launch.run):
        say(f"{launch.run} is already running: {trainer.url}")
    elif bucket.is_complete(f"{launch.run_path}/{runfolder.FINAL}"):
        say("This run has already finished.")
    else:
        cost = estimate(recipe, PRICES | hub.prices())
        if not confirm(_offer(launch, cost, resuming=bool(stored))):
            raise InputError("Nothing was started. Paid Jobs need a confirmation: --yes, or yes=True from Python.")
        bucket.create()
        bucket.upload(shipping.code_files(launch) | ({} if stored else shipping.input_files(launch, out)))
        if not stored:  # last, since it is what says that the inputs are there
            bucket.upload({f"{launch.run_path}/{runfolder.RUN}": out / runfolder.RUN})
        trainer = _start(hub, launch, job_specs(launch, cost), say)
    if trainer and detach:
        say(f"See `lorasync status {launch.run}`. The same command again follows the run and downloads it.")
        return
    ending = _follow(hub, trainer, say) if trainer else ""
    download(bucket, launch.run, out)
    if not runfolder.is_complete(out / runfolder.FINAL):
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
    final = bucket.read_json(f"{folder}/{runfolder.FINAL}/{runfolder.MANIFEST}") or {}  # a listing may be behind
    names = {*bucket.files(folder), runfolder.RUN, *(f"{runfolder.FINAL}/{n}" for n in [*final, runfolder.MANIFEST])}
    wanted = {f"{folder}/{n}": out / n for n in names if not n.startswith(skipped) and ".." not in Path(n).parts}
    bucket.download({path: wanted[path] for path in bucket.sizes(list(wanted))})


def _offer(launch: Launch, cost: Cost, resuming: bool) -> str:
    recipe = launch.recipe
    return (
        f"{'Resume' if resuming else 'Start'} {launch.run} as {launch.namespace}: a trainer on {recipe.trainer_flavor} "
        f"and {recipe.replicas} replicas on {recipe.replica_flavor}, at ${cost.per_hour_usd:.2f} an hour.\n"
        f"A whole run is expected to take {cost.expected_minutes} minutes and cost ${cost.expected_usd:.2f}. "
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
    say("The run no longer needs this machine. Ctrl-C stops its Jobs; closing the terminal does not.")
    return job


def _still_watching(hub: Hub, guard: JobInfo) -> None:
    if (status := hub.inspect(guard).status).stage in ENDED:
        log = "\n".join(hub.log_so_far(guard)[-10:])
        raise RunError(f"The watchdog has ended ({status.message or status.stage}).\n{log}")


def _watching(hub: Hub, guard: JobInfo, timeout_s: float) -> JobInfo:
    deadline = time.monotonic() + timeout_s
    while not (hub.inspect(guard).status.stage == "RUNNING" and watchdog.READY in "".join(hub.log_so_far(guard))):
        _still_watching(hub, guard)
        if time.monotonic() > deadline:
            raise RunError(f"The watchdog was not watching after {timeout_s:g} s: {guard.url}")
        time.sleep(hub.poll_s / 2)
    return guard


def _follow(hub: Hub, trainer: JobInfo, say: Say) -> str:
    """Stream the trainer's log, and return how it ended. Its stage says when that is, because log streams drop."""
    launch = {LAUNCH_LABEL: (trainer.labels or {})[LAUNCH_LABEL]}
    over = threading.Event()
    printer = threading.Thread(target=hub.stream_log, args=(trainer, say, over), daemon=True)
    try:
        printer.start()
        while trainer.status.stage not in ENDED:
            time.sleep(hub.poll_s)
            try:
                trainer = hub.inspect(trainer)
            except HubError as error:  # losing the network is no reason to lose the run
                if not error.may_pass:
                    raise
                say("The Hub cannot be reached. The run goes on without this machine.")
    except KeyboardInterrupt:
        say("Stopping the Jobs. The same command again resumes from the last checkpoint.")
        hub.cancel(launch)
        raise
    finally:
        over.set()
    hub.cancel(launch)
    printer.join(hub.poll_s)
    return _post_mortem(hub, trainer, hub.jobs(launch))


def _post_mortem(hub: Hub, trainer: JobInfo, jobs: list[JobInfo]) -> str:
    lines = [f"The trainer ended as {trainer.status.stage} ({trainer.status.message or 'no message'}): {trainer.url}"]
    for job in jobs:
        with contextlib.suppress(HubError):
            if name_of(job) == "watchdog":
                lines += [f"The watchdog said: {line}" for line in hub.log_so_far(job) if line.startswith("Stopping")]
            elif job.id != trainer.id and job.status.stage == "ERROR":
                lines += [f"{name_of(job)} failed:", *(f"  | {line}" for line in hub.log_so_far(job)[-20:])]
    return "\n".join(lines)
