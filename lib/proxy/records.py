"""What the proxy saw."""

import logging
import time
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..sync import Fleet, Replica

log = logging.getLogger(__name__)

Stream = Literal["routing", "sync", "replicas"]
OPEN_AFTER_S = 0.5  # a try that fails sooner was turned away, and no token was spent on it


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
        while self._folder and self._pending:
            stream, rows = self._pending.popitem()
            try:
                with (self._folder / f"{stream}.jsonl").open("a+b") as file:
                    file.seek(max(file.tell() - 1, 0))
                    cut_off = file.read(1) not in (b"", b"\n")  # a failed write left half a line
                    file.write(b"\n" + rows if cut_off else rows)
            except OSError as error:  # a full disk must not end a run
                log.warning("rows of %s.jsonl in %s were lost: %s", stream, self._folder, error)


class Abandoned:
    """Counts the open rollouts that are thrown away or lost. They go in bursts, so `report` makes one event of many."""

    def __init__(self, fleet: Fleet, records: Records) -> None:
        self._fleet, self._records = fleet, records
        self._ages: defaultdict[tuple[Replica, bool], list[float]] = defaultdict(list)

    def add(self, replica: Replica, age_s: float, by_proxy: bool) -> None:
        self._records.counts["abandoned", replica.index] += 1
        self._ages[replica, by_proxy].append(age_s)

    def report(self) -> None:
        while self._ages:
            (replica, by_proxy), ages = self._ages.popitem()
            if by_proxy:
                text = f"had {len(ages)} open rollouts taken back, to be sampled again"
            else:
                text = (
                    f"lost {len(ages)} open rollouts, cut after up to {max(ages):.1f} s of silence. "
                    "Sampling them again favours short replies. If the replica is well, its gateway "
                    "may limit how long a request can be silent."
                )
            # Every event is recorded, but a gateway that keeps cutting must not flood the log.
            is_news = self._fleet.is_news((replica, by_proxy))
            words = {"warning": text} if is_news else {"message": f"{replica} {text}"}
            self._fleet.event("abandoned", replica, rollouts=len(ages), **words)


Losses = Abandoned  # its earlier name
