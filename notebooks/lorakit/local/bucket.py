"""One replica's late view of the bucket, without FUSE: a mirror folder that is brought up to date when looked at."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path


class LateBucket:
    """A file appears `lag_s` after it was published, and until then the mirror keeps whatever it had at that path.

    A look that finds nothing is remembered for `miss_s`, as hf-mount's negative cache does. With `partial_s`, a file
    stays cut in half for that long after it appears, the small ones excepted. What lies in `own_disk` is the replica's
    own, and is never late.
    """

    def __init__(
        self,
        bucket: Path,
        mirror: Path,
        lag_s: float,
        miss_s: float = 1.0,
        partial_s: float = 0.0,
        clock: Callable[[], float] = time.time,
        own_disk: Path | None = None,
    ) -> None:
        self.bucket, self.mirror = bucket.resolve(), mirror.resolve()
        self.lag_s, self.miss_s, self.partial_s, self._clock = lag_s, miss_s, partial_s, clock
        self._own_disk = own_disk and own_disk.resolve()
        self._missed: dict[Path, float] = {}
        self._mirrored: set[Path] = set()

    def look(self, folder: str | Path) -> Path:
        """Where the replica finds this folder of the bucket, with as much in it as it can see by now."""
        source, now = Path(folder).resolve(), self._clock()
        if self._own_disk and source.is_relative_to(self._own_disk):
            return source
        if not source.is_relative_to(self.bucket):
            return self.mirror / ".outside-the-bucket"  # a Job sees nothing of the trainer's own disk
        seen = self.mirror / source.relative_to(self.bucket)
        self._missed = {path: until for path, until in self._missed.items() if until > now}
        if source in self._missed:
            return seen
        for gone in [path for path in self._mirrored if not path.exists()]:
            self._mirrored.remove(gone)
            shutil.rmtree(self.mirror / gone.relative_to(self.bucket), ignore_errors=True)
        for file in source.glob("*"):
            if file.is_file():
                age = now - file.stat().st_mtime - self.lag_s
                if age >= 0:
                    content = file.read_bytes()
                    cut = age < self.partial_s and file.suffix != ".json"
                    seen.mkdir(parents=True, exist_ok=True)
                    # Replaced and not overwritten: a server may have the old file mapped into memory.
                    (seen / ".arriving").write_bytes(content[: len(content) // 2] if cut else content)
                    (seen / ".arriving").replace(seen / file.name)
                    self._mirrored.add(source)
        if not seen.exists():
            self._missed[source] = now + self.miss_s
        return seen
