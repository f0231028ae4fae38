"""The trainer Job's main program: finds the replicas, runs proxy and trainer, and leaves all in the bucket."""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from ... import runfolder
from ...errors import InputError, RunError
from ...recipe import Recipe
from ..local import progress_line, start_processes
from ..prepare import begin_attempt
from ..services import Folders, Vllm
from .hub import Hub, HubError, active, name_of
from .storage import Bucket
from .watchdog import LAUNCH_LABEL

RECORDS = ("routing.jsonl", "sync.jsonl", "replicas.jsonl", runfolder.METRICS, "logs/*.log")
POLLS_TO_CONFIRM = 60


def replica_urls(hub: Hub, launch: str, expected: int) -> list[str]:
    """A Job has no address while it is queued. The watchdog bounds this wait."""
    while True:
        with contextlib.suppress(HubError):
            jobs = [job for job in hub.jobs({LAUNCH_LABEL: launch}) if name_of(job).startswith("replica")]
            alive = [hub.inspect(job).status.expose_urls for job in sorted(active(jobs), key=name_of)]
            if len(jobs) == expected and all(alive):
                if not alive:
                    raise RunError("Every replica has ended.")
                return [urls[0] for urls in alive if urls]
        time.sleep(hub.poll_s / 2)


def copy_records(source: Path, target: Path) -> None:
    for file in (file for pattern in RECORDS for file in source.glob(pattern)):
        text = file.read_text(errors="replace")
        runfolder.write_text(target / file.relative_to(source), text[: text.rfind("\n") + 1])  # whole lines only


def confirm_landed(bucket: Bucket, out: Path, folder: str, poll_s: float) -> None:
    """A mount uploads in the background, drops a file whose upload failed, and has only seconds once the Job ends."""
    kept = [out / runfolder.RUN, *(file for pattern in RECORDS for file in out.glob(pattern))]
    for sealed in filter(runfolder.is_complete, [*out.glob("checkpoint-*"), out / runfolder.FINAL]):
        kept += [file for file in sealed.rglob("*") if file.is_file()]
    missing = {f"{folder}/{file.relative_to(out).as_posix()}": file for file in kept}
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
            folders = Folders(out, records, Path(scratch), checkpoint, accelerate_config)
            with start_processes(recipe, folders, Vllm(), print) as running:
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
