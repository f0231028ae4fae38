"""How the trainer's Job makes sure that what it has written is in the bucket before it ends."""

import contextlib
import time
from pathlib import Path

from ... import runfolder
from ...errors import RunError
from ...runfolder.files import files_in
from ...runfolder.names import BEST, FINAL, LIVE_RECORDS, RUN
from .hub import HubError
from .storage import Bucket

POLLS_TO_CONFIRM = 60
POLLS_FOR_THE_MOUNT = 20  # after that many, a missing file is uploaded through the API


def whole_lines(folder: Path) -> dict[str, bytes]:
    """What each live record holds up to its last line break, by its path in the folder."""
    records = {}
    for pattern in LIVE_RECORDS:
        for file in folder.glob(pattern):
            content = file.read_bytes()
            records[file.relative_to(folder).as_posix()] = content[: content.rfind(b"\n") + 1]
    return records


def copy_records(source: Path, target: Path) -> None:
    for name, content in whole_lines(source).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(content)


def confirm_landed(bucket: Bucket, out: Path, folder: str, poll_s: float) -> None:
    """A mount uploads in the background, drops a file whose upload failed, and has only seconds once the Job ends."""
    kept = {f"{folder}/{file.relative_to(out).as_posix()}": file for file in _results(out)}
    with contextlib.suppress(HubError):
        bucket.upload({path: file for path, file in kept.items() if _replaces_another(file, out)})

    missing = kept
    for poll in range(1, POLLS_TO_CONFIRM + 1):
        with contextlib.suppress(HubError):
            landed = bucket.sizes(list(missing))
            missing = {path: file for path, file in missing.items() if landed.get(path) != file.stat().st_size}
            if not missing:
                print(f"{len(kept)} files are confirmed in the bucket.")
                return
            if poll % POLLS_FOR_THE_MOUNT == 0:
                bucket.upload(missing)
        time.sleep(poll_s / 5)
    raise RunError(f"These files are not in the bucket: {', '.join(missing)}")


def _results(out: Path) -> list[Path]:
    records = [out / name for name in (RUN, runfolder.EVAL, runfolder.EVAL_ROLLOUTS)]
    adapters = [*out.glob("checkpoint-*"), *out.glob("ended-at-*/*"), out / BEST, out / FINAL]
    files = list(filter(Path.exists, records))
    for sealed in filter(runfolder.is_complete, adapters):
        files += files_in(sealed).values()
    return files


def _replaces_another(file: Path, out: Path) -> bool:
    """Such a file may have the old one's size, so its size would not prove that it has landed."""
    if file.parent == out / FINAL:
        return any(out.glob("ended-at-*"))
    return file == out / RUN or file.parent == out / BEST
