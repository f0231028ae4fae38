"""What the proxy saw."""

import logging
import time
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import Any, Literal

import msgspec

log = logging.getLogger(__name__)

Stream = Literal["routing", "sync", "replicas"]


class Records:
    """Counts and the latest events in memory. With a folder, `flush` appends every row there."""

    def __init__(self, folder: Path | None) -> None:
        self.counts: Counter[tuple[str, int]] = Counter()  # (what, replica)
        self.events: deque[dict[str, Any]] = deque(maxlen=1000)
        self._folder = folder
        self._pending: defaultdict[Stream, bytearray] = defaultdict(bytearray)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def add(self, stream: Stream, row: dict[str, Any]) -> None:
        row["time"] = round(time.time(), 4)
        if stream == "sync":
            self.events.append(row)
        if self._folder:
            self._pending[stream] += msgspec.json.encode(row) + b"\n"

    def flush(self) -> None:
        while self._folder and self._pending:
            stream, rows = self._pending.popitem()
            try:
                with (self._folder / f"{stream}.jsonl").open("a+b") as file:
                    file.seek(max(file.tell() - 1, 0))
                    cut_off = file.read(1) not in (b"", b"\n")  # a failed write left half a line
                    file.write(b"\n" + rows if cut_off else rows)
            except OSError as error:  # a full disk must not end a run
                log.warning("rows of %s.jsonl in %s were lost: %s", stream, self._folder, error)
