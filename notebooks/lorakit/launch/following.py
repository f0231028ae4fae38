"""Follows a trainer's Job from this machine until it ends. The run does not depend on that."""

import contextlib
import shlex
import signal
import sys
import threading
import time

from huggingface_hub import JobInfo

from ..task.lengths import Say
from .jobs.hub import Hub, HubError, name_of, obituary
from .jobs.specs import Launch
from .jobs.watchdog import ENDED, LAUNCH_LABEL
from .processes import handled


def follow(hub: Hub, launch: Launch, trainer: JobInfo, say: Say) -> str:
    """Stream the trainer's log, and return how it ended. Its stage says when that is, because log streams drop."""
    labels = {LAUNCH_LABEL: (trainer.labels or {})[LAUNCH_LABEL]}  # an earlier launch's, if this one only follows
    over, shown = threading.Event(), []

    def show(line: str) -> None:
        if not over.is_set():
            shown.append(line)
            say(line)

    farewell = f"The run goes on. `{command_for('stop', launch)}` ends it."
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


def command_for(name: str, launch: Launch) -> str:
    """A command about this run that works as typed, in any directory."""
    namespace = ["--namespace", launch.namespace] if launch.recipe.namespace else []
    run = ["--", launch.run] if launch.run.startswith("-") else [launch.run]
    return shlex.join(["lorasync", name, *namespace, *run])
