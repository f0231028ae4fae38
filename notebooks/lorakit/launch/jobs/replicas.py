"""How the trainer's Job finds the replicas of its launch, and ends them."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import JobInfo

from ... import runfolder
from ...errors import RunError
from .hub import Hub, HubError, active, name_of, url_of
from .watchdog import ENDED, LAUNCH_LABEL


def replica_urls(hub: Hub, launch: str, expected: int) -> list[str]:
    """The replicas that are running, as soon as one is. The watchdog bounds this wait."""
    while True:
        with contextlib.suppress(HubError):
            jobs = _replicas(hub, launch)
            if len(jobs) == expected and not active(jobs):
                raise RunError("Every replica has ended.")
            if urls := [url for job in active(jobs) if (url := url_of(hub.inspect(job)))]:
                return urls
        time.sleep(hub.poll_s / 2)


@contextlib.contextmanager
def late_replicas(hub: Hub, launch: str, expected: int, urls: list[str], file: Path) -> Iterator[None]:
    """Keep adding replicas to the file that the proxy reads, until each has started or ended."""
    urls, over = list(urls), threading.Event()
    settled: set[str] = set()

    def look() -> None:
        for job in _replicas(hub, launch):
            if job.id in settled:
                continue
            job = hub.inspect(job)
            if url := url_of(job):
                if url not in urls:
                    urls.append(url)
                    runfolder.write_text(file, "\n".join(urls) + "\n")
                print(f"{name_of(job)} has started. In the proxy's records it is number {urls.index(url)}.")
                settled.add(job.id)
            elif job.status.stage in ENDED:
                print(f"Warning: {name_of(job)} is {job.status.stage}. Training goes on with the others.")
                settled.add(job.id)

    def keep_looking() -> None:
        while len(settled) < expected and not over.wait(hub.poll_s):
            with contextlib.suppress(HubError):
                look()

    runfolder.write_text(file, "\n".join(urls) + "\n")
    threading.Thread(target=keep_looking, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _replicas(hub: Hub, launch: str) -> list[JobInfo]:
    jobs = hub.jobs({LAUNCH_LABEL: launch})
    return sorted((job for job in jobs if name_of(job).startswith("replica")), key=name_of)


def cancel_replicas(hub: Hub, launch: str) -> None:
    with contextlib.suppress(HubError):  # the watchdog does the same, in case this fails
        hub.cancel({LAUNCH_LABEL: launch}, spare=["trainer", "watchdog"])
