"""The trainer Job's main program: finds the replicas, runs proxy and trainer, and leaves all in the bucket."""

import argparse
import contextlib
import math
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from ..errors import InputError, RunError
from ..runfolder import RunFolder
from .jobs.hub import Hub, HubError
from .jobs.landing import confirm_landed, copy_records, whole_lines
from .jobs.replicas import cancel_replicas, late_replicas, replica_urls
from .jobs.storage import Bucket, run_path
from .local import progress_line, start_processes
from .patience import Patience
from .prepare import begin_attempt
from .services import Folders, Vllm

_STORAGE_TIMEOUT_S = 240  # a mount or an upload can hang, and the replicas are billed meanwhile


def main(
    namespace: str, launch: str, out: Path, accelerate_config: Path, start_s: float = math.inf, step_s: float = math.inf
) -> None:
    run = RunFolder(out)
    recipe = run.recipe
    hub = Hub(namespace, recipe.poll_s)
    bucket, folder = Bucket(hub, f"{namespace}/{recipe.bucket}"), run_path(out.name)

    def save_records() -> None:
        """Not through the mount, where every close of a file puts the adapters' uploads off by 2 s."""
        files = {f"{folder}/{name}": content for name, content in whole_lines(records).items()}
        hub.once(lambda: bucket.upload(files), _STORAGE_TIMEOUT_S)

    def confirm_the_rest() -> None:
        hub.once(lambda: confirm_landed(bucket, out, folder, hub.poll_s), _STORAGE_TIMEOUT_S)

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as at_the_end:
        records, replicas_file = Path(scratch, "records"), Path(scratch, "replicas.txt")
        # From the last to the first, each even if another fails. The watchdog may cancel this Job meanwhile.
        at_the_end.callback(cancel_replicas, hub, launch)
        at_the_end.callback(confirm_the_rest)
        at_the_end.callback(save_records)
        at_the_end.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        try:
            copy_records(out, records)
            checkpoint = begin_attempt(run, print)
            if checkpoint:  # ranks that map one file on the mount have died of SIGBUS
                checkpoint = Path(shutil.copytree(checkpoint, Path(scratch, checkpoint.name)))
            urls = replica_urls(hub, launch, recipe.replicas)
            recipe = recipe.model_copy(update={"replica_urls": urls, "replica_token_env": "HF_TOKEN"})
            folders = Folders(out, records, Path(scratch), checkpoint, accelerate_config, replicas_file)
            patience = Patience(recipe, start_s, step_s)
            with (
                late_replicas(hub, launch, recipe.replicas, urls, replicas_file),
                start_processes(recipe, folders, Vllm(), print, patience) as running,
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
    parser.add_argument("--namespace", required=True)
    parser.add_argument("--launch", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--accelerate-config", type=Path, required=True)
    parser.add_argument("--start-s", type=float, default=math.inf, help="how long the trainer may take to start")
    parser.add_argument("--step-s", type=float, default=math.inf, help="how long a step is expected to take")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The Job was cancelled or timed out."))
    try:
        main(**vars(parser.parse_args()))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
