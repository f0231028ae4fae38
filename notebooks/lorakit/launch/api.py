"""Starting, watching and stopping runs on either backend. The Hub client is imported only when it is needed."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError, Stopped
from ..recipe import Recipe
from ..runfolder import RunFolder
from ..runfolder.names import is_named
from ..task.lengths import Say
from . import local, lock, resume
from .jobs.specs import KIT_LABEL, RUN_LABEL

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
    folder = RunFolder(out)
    if folder.exists and folder.is_finished and folder.final_step == recipe.steps:
        resume.decide(recipe, folder, say)  # refuses another recipe. It needs no login, and writes nothing
        say(resume.ALREADY_FINISHED)
    elif recipe.backend == "jobs":
        from . import on_jobs

        on_jobs.run(recipe, out, confirm=_confirmer(yes, say), detach=detach, say=say)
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
    from . import doctor_jobs

    if recipe.backend != "jobs":
        raise InputError("doctor checks a launch on Jobs, and this recipe runs on this machine.")
    return doctor_jobs.doctor(recipe, confirm=_confirmer(yes, say), say=say)


def status(run: str | Path | None = None, namespace: str = "") -> list[dict[str, str]]:
    """A run's Jobs, oldest first. `run` is its folder, its id or its name; with none, all of this kit's Jobs."""
    if run and _is_local(run):
        return [_local_status(RunFolder(run))]
    from .jobs.hub import name_of

    return [
        {
            "run": _run_of(job),
            "job": name_of(job),
            "stage": job.status.stage,
            "detail": " ".join(filter(None, [job.flavor, job.url, job.status.message])),
        }
        for job in _jobs_of(_hub(run, namespace), run)
    ]


def logs(run: str | Path, job: str = "trainer", follow: bool = False, namespace: str = "", say: Say = print) -> None:
    """Show the log of one Job of a run's latest launch, or of one process of a run on this machine."""
    if _is_local(run):
        found = {path.stem: path for path in Path(run, "logs").glob("*.log")}
        if job not in found or follow:
            raise InputError(f"A run on this machine has the logs {sorted(found)}. To follow one, use `tail -f`.")
        say(found[job].read_text(errors="replace"))
        return
    from .jobs.hub import active, name_of

    hub = _hub(run, namespace)
    jobs = _jobs_of(hub, run)
    _only_one(run, {_run_of(each) for each in active(jobs) or jobs})
    latest = {name_of(each): each for each in jobs}
    if job not in latest:
        raise InputError(f"The run {run} has no Job named {job}. It has: {', '.join(latest) or 'none'}.")
    if follow:
        hub.stream_log(latest[job], say, threading.Event())
    else:
        say("\n".join(hub.log_so_far(latest[job])))


def stop(run: str | Path, namespace: str = "") -> int:
    """End a run, and nothing else of the program that started it. Returns how many Jobs or runs were still going."""
    if _is_local(run):
        return int(lock.request_stop(Path(run)))
    from .jobs.hub import active

    hub = _hub(run, namespace)
    if not run or not (jobs := _jobs_of(hub, run)):  # a misspelt name must not read as "nothing is running"
        listing = f"lorasync status --namespace {hub.namespace}"
        raise InputError(f"{hub.namespace} has no run named {run}. `{listing}` lists the runs.")
    run_id = _only_one(run, set(map(_run_of, active(jobs))))
    return len(hub.cancel({KIT_LABEL: "1", RUN_LABEL: run_id})) if run_id else 0


def download(
    run: str | Path, out: str | Path, bucket: str = "", namespace: str = "", checkpoints: bool = False
) -> Path:
    """Copy a run from its bucket, which is found through its Jobs unless it is named. Of the checkpoints, the last."""
    from . import home
    from .jobs.storage import Bucket

    hub, target = _hub(run, namespace), RunFolder(out)
    jobs = _jobs_of(hub, run)
    mounted = [volume.source for job in jobs for volume in job.volumes or []]
    name = bucket or _stored_recipe(run).get("bucket") or Recipe().bucket
    source = Bucket(hub, mounted[-1] if mounted and not bucket else f"{hub.namespace}/{name}")

    ids = {RunFolder(run).id} if RunFolder(run).exists else home.runs_named(source, run) | set(map(_run_of, jobs))
    ids = {run_id for run_id in ids if home.is_there(source, run_id)}
    run_id = target.id if target.exists and target.id in ids else _only_one(run, ids)
    if not run_id:
        raise InputError(f"The bucket {source.id} holds no run named {run}.")
    with lock.only_user_of(target.path):
        home.fetch(source, run_id, target, checkpoints)
    return target.path


def _stored_recipe(run: str | Path | None) -> dict[str, Any]:
    return runfolder.read_run(Path(run))["recipe"] if run and RunFolder(run).exists else {}


def _is_local(run: str | Path | None) -> bool:
    return _stored_recipe(run).get("backend") == "local"


def _local_status(run: RunFolder) -> dict[str, str]:
    holder = lock.holder(run.path)
    unfinished = "RUNNING" if holder else "STOPPED"
    stage = "COMPLETED" if run.is_finished else unfinished
    where = holder.host if holder and not holder.is_here else "this machine"
    steps_done = len(runfolder.read_rows(run.path / runfolder.METRICS))
    progress = f"step {steps_done}/{_stored_recipe(run.path)['steps']}"
    return {"run": run.path.name, "job": where, "stage": stage, "detail": progress}


def _hub(run: str | Path | None, namespace: str) -> Any:
    from .jobs.hub import Hub

    return Hub(namespace or _stored_recipe(run).get("namespace", ""))


def _jobs_of(hub: Any, run: str | Path | None) -> list[Any]:
    """Oldest first. A folder means its own run, and a name every run that goes by it."""
    from .jobs.hub import oldest_first

    if run and RunFolder(run).exists:
        return oldest_first(hub.jobs({KIT_LABEL: "1", RUN_LABEL: RunFolder(run).id}))
    return oldest_first(job for job in hub.jobs({KIT_LABEL: "1"}) if not run or is_named(_run_of(job), run))


def _run_of(job: Any) -> str:
    return job.labels[RUN_LABEL]


def _only_one(name: str | Path, ids: set[str]) -> str | None:
    if len(ids) > 1:
        raise InputError(f"Several runs go by the name {name}: {', '.join(sorted(ids))}. Give one's id or its folder.")
    return min(ids, default=None)
