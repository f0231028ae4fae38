"""Starting, watching and stopping runs on either backend. The Hub client is imported only when it is needed."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError, Stopped
from ..recipe import Recipe
from . import local, lock
from .jobs.specs import KIT_LABEL, RUN_LABEL, run_name
from .prepare import _as_begun, check_same_run
from .task import Say

Yes = bool | Callable[[str], bool]


def _confirmer(yes: Yes, say: Say) -> Callable[[str], bool]:
    def confirm(offer: str) -> bool:
        say(offer)
        # Only True itself. papermill's `-p LIVE false` arrives as the string "false", which is truthy.
        return (yes("Go ahead?") if callable(yes) else yes) is True

    return confirm


def run(
    recipe: Recipe,
    out: str | Path,
    *,
    yes: Yes = False,
    detach: bool = False,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    say: Say = print,
) -> Path:
    """Train to the end, resuming if the run is unfinished. Returns the run folder.

    Paid Jobs start only if `yes` is True, or is a function that asks and returns True. Their progress goes to `say`;
    `on_step` gets the metrics of a run on this machine.
    """
    out = Path(out)
    recipe = _as_begun(recipe, out, say)
    if runfolder.is_finished(out) and _stored_recipe(out)["steps"] == recipe.steps:
        check_same_run(recipe, out)
        say("This run has already finished. To go on, raise steps.")
    elif recipe.backend == "jobs":
        from .jobs import launcher

        launcher.run(recipe, out, confirm=_confirmer(yes, say), detach=detach, say=say)
    elif detach:
        raise InputError("Only a run on Jobs can be detached. One on this machine ends with its launcher.")
    else:
        with local.start(recipe, out, say) as running:
            for row in running:
                if on_step:
                    on_step(row)
        if running.stopped:
            raise Stopped("The run was stopped. The same command resumes from its last checkpoint.")
    return out


def doctor(recipe: Recipe, *, yes: Yes = False, say: Say = print) -> dict[str, Any]:
    """Rehearse this recipe on CPU Jobs, in the real image, and try the bucket, mount and gateway that it will use."""
    from .jobs import doctor

    if recipe.backend != "jobs":
        raise InputError("doctor checks a launch on Jobs, and this recipe runs on this machine.")
    return doctor.doctor(recipe, confirm=_confirmer(yes, say), say=say)


def _stored_recipe(run: str | Path | None) -> dict[str, Any]:
    return runfolder.read_run(Path(run))["recipe"] if run and Path(run, runfolder.RUN).exists() else {}


def _is_local(run: str | Path | None) -> bool:
    return _stored_recipe(run).get("backend") == "local"


def _hub_and_labels(run: str | Path | None, namespace: str) -> tuple[Any, dict[str, str]]:
    from .jobs.hub import Hub

    hub = Hub(namespace or _stored_recipe(run).get("namespace", ""))
    return hub, {KIT_LABEL: "1"} | ({RUN_LABEL: run_name(run)} if run else {})


def status(run: str | Path | None = None, namespace: str = "") -> list[dict[str, str]]:
    """A run's Jobs, oldest first. `run` is its name or its folder; with none, all of this kit's Jobs."""
    if run and _is_local(run):
        out = Path(run)
        done = runfolder.is_finished(out)
        holder = lock.holder(out)
        stage = "COMPLETED" if done else "RUNNING" if holder else "STOPPED"
        where = holder.host if holder and not holder.is_here else "this machine"
        progress = f"step {len(runfolder.read_rows(out / runfolder.METRICS))}/{_stored_recipe(run)['steps']}"
        return [{"run": out.name, "job": where, "stage": stage, "detail": progress}]
    from .jobs.hub import name_of, oldest_first

    hub, labels = _hub_and_labels(run, namespace)
    return [
        {
            "run": (job.labels or {})[RUN_LABEL],
            "job": name_of(job),
            "stage": job.status.stage,
            "detail": " ".join(filter(None, [job.flavor, job.url, job.status.message])),
        }
        for job in oldest_first(hub.jobs(labels))
    ]


def logs(run: str | Path, job: str = "trainer", follow: bool = False, namespace: str = "", say: Say = print) -> None:
    """Show the log of one Job of a run's latest launch, or of one process of a run on this machine."""
    if _is_local(run):
        found = {path.stem: path for path in Path(run, "logs").glob("*.log")}
        if job not in found or follow:
            raise InputError(f"A run on this machine has the logs {sorted(found)}. To follow one, use `tail -f`.")
        say(found[job].read_text(errors="replace"))
        return
    from .jobs.hub import name_of, oldest_first

    hub, labels = _hub_and_labels(run, namespace)
    latest = {name_of(each): each for each in oldest_first(hub.jobs(labels))}
    if job not in latest:
        raise InputError(f"The run {run_name(run)} has no Job named {job}. It has: {', '.join(latest) or 'none'}.")
    if follow:
        hub.stream_log(latest[job], say, threading.Event())
    else:
        say("\n".join(hub.log_so_far(latest[job])))


def stop(run: str | Path, namespace: str = "") -> int:
    """End a run, and nothing else of the program that started it. Returns how many Jobs or runs were still going."""
    if _is_local(run):
        return int(lock.request_stop(Path(run)))
    hub, labels = _hub_and_labels(run, namespace)
    if not run or not hub.jobs(labels):  # a misspelt name must not read as "nothing is running"
        listing = f"lorasync status --namespace {hub.namespace}"
        raise InputError(f"{hub.namespace} has no run named {run}. `{listing}` lists the runs.")
    return len(hub.cancel(labels))


def download(
    run: str | Path, out: str | Path, bucket: str = "", namespace: str = "", checkpoints: bool = False
) -> Path:
    """Copy a run's records and final adapter from its bucket, which is found through its Jobs unless it is named."""
    from .jobs import launcher
    from .jobs.hub import oldest_first
    from .jobs.storage import Bucket

    hub, labels = _hub_and_labels(run, namespace)
    mounted = [volume.source for job in oldest_first(hub.jobs(labels)) for volume in job.volumes or []]
    bucket_id = mounted[-1] if mounted and not bucket else f"{hub.namespace}/{bucket or Recipe().bucket}"
    launcher.download(Bucket(hub, bucket_id), run_name(run), Path(out), checkpoints)
    return Path(out)
