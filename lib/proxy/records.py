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

    def event(self, details: dict[str, Any]) -> None:
        self.events.append(details)
        self.add("sync", details)

    def add(self, stream: Stream, row: dict[str, Any]) -> None:
        row["time"] = round(time.time(), 4)
        if self._folder:
            self._pending[stream] += msgspec.json.encode(row) + b"\n"

    def flush(self) -> None:
        for stream, pending in self._pending.items():
            if self._folder and pending:
                try:
                    with (self._folder / f"{stream}.jsonl").open("ab") as file:
                        file.write(pending)
                except OSError as error:  # a full disk must not end a run
                    log.warning("records were lost: %s", error)
                pending.clear()
