"""Starts a run on Jobs, follows it and brings it home. Nothing here has to stay alive for the run to end well."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import JobInfo

from .. import runfolder
from ..errors import InputError, RunError
from ..keys import Is, Recipe, keys_that
from ..runfolder import RunFolder
from ..task.lengths import Say
from . import home, lock, resume
from .following import command_for, follow
from .jobs import shipping
from .jobs.cost import PRICES, check_reaches_a_checkpoint, estimate
from .jobs.hub import Hub
from .jobs.offer import cautions, not_rehearsed, offer
from .jobs.specs import Launch, job_specs, tracker_keys
from .jobs.starting import running_trainer, start_jobs
from .jobs.storage import Bucket
from .prepare import carry_out
from .resume import Next

Confirm = Callable[[str], bool]


def run(recipe: Recipe, out: Path, *, confirm: Confirm, detach: bool, say: Say) -> None:
    estimate(recipe)  # refuses what needs no login to refuse
    hub, folder = Hub(recipe.namespace, recipe.poll_s), RunFolder(out)
    with lock.only_user_of(out):
        trainer = running_trainer(hub, folder.id) if folder.exists else None
        if trainer:
            _join(recipe, folder, trainer, say)
        else:
            trainer = _start_or_resume(hub, recipe, folder, confirm, say)
    if not trainer:
        return
    launch = _launch_of(hub, folder)
    if detach:
        say(f"See `{command_for('status', launch)}`, and end it with `{command_for('stop', launch)}`.")
        say("The same command again, without --detach, follows the run and downloads it.")
        return

    ending = follow(hub, launch, trainer, say)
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
    check_reaches_a_checkpoint(recipe, cost, done=runfolder.step_of(run.last_checkpoint))
    receipt = bucket.read_json(shipping.receipt_path(launch))
    for caution in cautions(hub, launch.recipe) + not_rehearsed(receipt, launch.recipe):
        say(caution)
    run_json = f"{launch.run_path}/{runfolder.RUN}"
    before_asking = bucket.read_json(run_json)
    if not confirm(offer(launch, cost, resuming=run.has_trained)):
        raise InputError("Nothing was started. Paid Jobs need a confirmation: --yes, or yes=True from Python.")
    # The question may have stood open for hours, and a copy of the folder is the same run.
    if running_trainer(hub, launch.run) or bucket.read_json(run_json) != before_asking:
        raise RunError(f"{launch.run} has just been started from somewhere else.")

    if decision.next is Next.RESUME:
        carry_out(decision, run, say)
    say(f"Uploading to {launch.bucket}.")
    bucket.create()
    bucket.upload(shipping.code_files(launch))
    run.update(launched=True)
    home.send(bucket, run)
    return start_jobs(hub, launch, job_specs(launch, cost), say)


def _launch_of(hub: Hub, run: RunFolder) -> Launch:
    """For its names alone, which every launch of the run shares."""
    return Launch(run.recipe, run.id, hub.namespace, id="")
