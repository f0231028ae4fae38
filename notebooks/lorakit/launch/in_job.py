"""The trainer Job's main program: finds the replicas, runs proxy and trainer, and leaves all in the bucket."""

import argparse
import contextlib
import math
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import JobInfo

from .. import runfolder
from ..errors import InputError, RunError
from ..runfolder import RunFolder
from ..runfolder.names import LIVE_RECORDS
from .jobs.hub import Hub, HubError, active, name_of, url_of
from .jobs.storage import Bucket, run_path
from .jobs.watchdog import ENDED, LAUNCH_LABEL
from .local import progress_line, start_processes
from .patience import Patience
from .prepare import begin_attempt
from .services import Folders, Vllm

POLLS_TO_CONFIRM = 60
_STORAGE_TIMEOUT_S = 240  # a mount or an upload can hang, and the replicas are billed meanwhile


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


def _cancel_replicas(hub: Hub, launch: str) -> None:
    with contextlib.suppress(HubError):  # the watchdog does the same, in case this fails
        hub.cancel({LAUNCH_LABEL: launch}, spare=["trainer", "watchdog"])


def _records(folder: Path) -> dict[str, bytes]:
    """The whole lines of each record, by its path in the folder."""
    found = {file: file.read_bytes() for pattern in LIVE_RECORDS for file in folder.glob(pattern)}
    return {file.relative_to(folder).as_posix(): text[: text.rfind(b"\n") + 1] for file, text in found.items()}


def copy_records(source: Path, target: Path) -> None:
    for name, content in _records(source).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(content)


def confirm_landed(bucket: Bucket, out: Path, folder: str, poll_s: float) -> None:
    """A mount uploads in the background, drops a file whose upload failed, and has only seconds once the Job ends."""
    kept = [file for name in (runfolder.RUN, runfolder.EVAL, runfolder.EVAL_ROLLOUTS) for file in out.glob(name)]
    folders = [*out.glob("checkpoint-*"), *out.glob("ended-at-*/*"), out / runfolder.BEST, out / runfolder.FINAL]
    for sealed in filter(runfolder.is_complete, folders):
        kept += [file for file in sealed.rglob("*") if file.is_file()]
    missing = {f"{folder}/{file.relative_to(out).as_posix()}": file for file in kept}
    # An adapter that replaces another has its sizes, so a size would not prove that it has landed.
    rewritten = [out / runfolder.BEST, out / runfolder.RUN]
    if any(out.glob("ended-at-*")):
        rewritten.append(out / runfolder.FINAL)
    with contextlib.suppress(HubError):
        bucket.upload({path: file for path, file in missing.items() if file in rewritten or file.parent in rewritten})
    for poll in range(1, POLLS_TO_CONFIRM + 1):
        with contextlib.suppress(HubError):
            landed = bucket.sizes(list(missing))
            missing = {path: file for path, file in missing.items() if landed.get(path) != file.stat().st_size}
            if not missing:
                return print(f"{len(kept)} files are confirmed in the bucket.")
            if poll % 20 == 0:  # the mount has had its chance
                bucket.upload(missing)
        time.sleep(poll_s / 5)
    raise RunError(f"These files are not in the bucket: {', '.join(missing)}")


def main(
    namespace: str, launch: str, out: Path, accelerate_config: Path, start_s: float = math.inf, step_s: float = math.inf
) -> None:
    run = RunFolder(out)
    recipe = run.recipe
    hub = Hub(namespace, recipe.poll_s)
    bucket, folder = Bucket(hub, f"{namespace}/{recipe.bucket}"), run_path(out.name)

    def save_records() -> None:
        """Not through the mount, where every close of a file puts the adapters' uploads off by 2 s."""
        files = {f"{folder}/{name}": content for name, content in _records(records).items()}
        hub.once(lambda: bucket.upload(files), _STORAGE_TIMEOUT_S)

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as at_the_end:
        records, replicas_file = Path(scratch, "records"), Path(scratch, "replicas.txt")
        # From the last to the first, each even if another fails. The watchdog may cancel this Job meanwhile.
        at_the_end.callback(_cancel_replicas, hub, launch)
        at_the_end.callback(hub.once, lambda: confirm_landed(bucket, out, folder, hub.poll_s), _STORAGE_TIMEOUT_S)
        at_the_end.callback(save_records)
        at_the_end.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        try:
            copy_records(out, records)
            if checkpoint := begin_attempt(run, print):  # ranks that map one file on the mount have died of SIGBUS
                checkpoint = Path(shutil.copytree(checkpoint, Path(scratch, checkpoint.name)))
            urls = replica_urls(hub, launch, recipe.replicas)
            recipe = recipe.model_copy(update={"replica_urls": urls, "replica_token_env": "HF_TOKEN"})
            folders = Folders(out, records, Path(scratch), checkpoint, accelerate_config, replicas_file)
            with (
                late_replicas(hub, launch, recipe.replicas, urls, replicas_file),
                start_processes(recipe, folders, Vllm(), print, Patience(recipe, start_s, step_s)) as running,
            ):
                running.echo = True  # a Job that is killed leaves no other log
                for row in running:
                    print(progress_line(row, recipe.steps))
                    if row["step"] % recipe.checkpoint_every == 0:
                        with contextlib.suppress(HubError):  # they go again at the next checkpoint
                            save_records()
        except RunError as error:
            print(f"error: {error}")  # now, since trouble with the bucket would take its place
            sys.exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, kind in {"--namespace": str, "--launch": str, "--out": Path, "--accelerate-config": Path}.items():
        parser.add_argument(flag, type=kind, required=True)
    parser.add_argument("--start-s", type=float, default=math.inf, help="how long the trainer may take to start")
    parser.add_argument("--step-s", type=float, default=math.inf, help="how long a step is expected to take")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The Job was cancelled or timed out."))
    try:
        main(**vars(parser.parse_args()))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
