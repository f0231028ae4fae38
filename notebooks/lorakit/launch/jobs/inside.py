"""The trainer Job's main program: finds the replicas, runs proxy and trainer, and leaves all in the bucket."""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import JobInfo

from ... import runfolder
from ...errors import InputError, RunError
from ...recipe import Recipe
from ..local import progress_line, start_processes
from ..prepare import begin_attempt
from ..services import Folders, Vllm
from .hub import Hub, HubError, active, name_of, url_of
from .storage import Bucket
from .watchdog import ENDED, LAUNCH_LABEL

RECORDS = ("routing.jsonl", "sync.jsonl", "replicas.jsonl", runfolder.METRICS, runfolder.ROLLOUTS, "logs/*.log")
POLLS_TO_CONFIRM = 60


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


def copy_records(source: Path, target: Path) -> None:
    """Copy the whole lines of each record that has changed: the mount uploads whatever is written."""
    for file in (file for pattern in RECORDS for file in source.glob(pattern)):
        copy, content = target / file.relative_to(source), file.read_bytes()
        content = content[: content.rfind(b"\n") + 1]
        if copy.exists() and copy.stat().st_size == len(content) and copy.read_bytes() == content:
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        staged = copy.with_name(f".{copy.name}.tmp")
        staged.write_bytes(content)
        staged.replace(copy)


def confirm_landed(bucket: Bucket, out: Path, folder: str, poll_s: float) -> None:
    """A mount uploads in the background, drops a file whose upload failed, and has only seconds once the Job ends."""
    patterns = (runfolder.RUN, runfolder.EVAL, runfolder.EVAL_ROLLOUTS, *RECORDS)
    kept = [file for pattern in patterns for file in out.glob(pattern)]
    folders = [*out.glob("checkpoint-*"), out / runfolder.BEST, out / runfolder.FINAL]
    for sealed in filter(runfolder.is_complete, folders):
        kept += [file for file in sealed.rglob("*") if file.is_file()]
    missing = {f"{folder}/{file.relative_to(out).as_posix()}": file for file in kept}
    # An adapter that replaces another has its sizes, so a size would not prove that it has landed.
    rewritten = [out / runfolder.BEST]
    if "final_step" in runfolder.read_run(out):
        rewritten += [out / runfolder.FINAL, out / runfolder.RUN]
    replaced = {path: file for path, file in missing.items() if file in rewritten or file.parent in rewritten}
    if replaced:
        with contextlib.suppress(HubError):
            bucket.upload(replaced)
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


def main(namespace: str, launch: str, out: Path, accelerate_config: Path) -> None:
    recipe = Recipe(**runfolder.read_run(out)["recipe"])
    hub = Hub(namespace, recipe.poll_s)
    # Every close of a file on the mount puts its uploads off by 2 s, the adapters' included. So logs stay on this disk.
    with tempfile.TemporaryDirectory() as scratch:
        records = Path(scratch, "records")
        records.mkdir()
        copy_records(out, records)
        try:
            if checkpoint := begin_attempt(out, print):  # ranks that map one file on the mount have died of SIGBUS
                checkpoint = Path(shutil.copytree(checkpoint, Path(scratch, checkpoint.name)))
            urls = replica_urls(hub, launch, recipe.replicas)
            recipe = recipe.model_copy(update={"replica_urls": urls, "replica_token_env": "HF_TOKEN"})
            replicas_file = Path(scratch, "replicas.txt")
            folders = Folders(out, records, Path(scratch), checkpoint, accelerate_config, replicas_file)
            with (
                late_replicas(hub, launch, recipe.replicas, urls, replicas_file),
                start_processes(recipe, folders, Vllm(), print) as running,
            ):
                for row in running:
                    print(progress_line(row, recipe.steps))
                    if row["step"] % recipe.checkpoint_every == 0:
                        try:
                            copy_records(records, out)
                        except OSError as error:  # they are copied again at the next checkpoint
                            print(f"Warning: the records were not copied to the bucket: {error}")
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the watchdog may cancel this Job once its replicas are gone
            copy_records(records, out)
            try:
                confirm_landed(Bucket(hub, f"{namespace}/{recipe.bucket}"), out, f"runs/{out.name}", recipe.poll_s)
            finally:
                with contextlib.suppress(HubError):  # the watchdog does the same, in case this fails
                    hub.cancel({LAUNCH_LABEL: launch}, spare=["trainer", "watchdog"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, kind in {"--namespace": str, "--launch": str, "--out": Path, "--accelerate-config": Path}.items():
        parser.add_argument(flag, type=kind, required=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The Job was cancelled or timed out."))
    try:
        main(**vars(parser.parse_args()))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
