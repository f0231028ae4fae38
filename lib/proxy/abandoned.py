"""Open rollouts that are thrown away or lost. Sampling one again favours short replies."""

import math
import time
from collections import defaultdict
from typing import NamedTuple

from ..sync import Sync
from ..sync.replica import Replica, Standing
from .records import Records

OPEN_AFTER_S = 0.5  # a try that fails sooner was turned away, and no token was spent on it
CUTS_IN_A_ROW = 3
SAME_AGE = 0.2  # as a share of the age


class _Cuts(NamedTuple):
    """Rollouts that were lost at one age. Each began after the last, so no one crash did it."""

    age_s: float
    times: int
    last_at: float


class Abandoned:
    """Counts them, and has a replica shut out if something always cuts its requests at one age."""

    def __init__(self, sync: Sync, records: Records) -> None:
        self._sync, self._records = sync, records
        self._ages: defaultdict[tuple[Replica, bool], list[float]] = defaultdict(list)
        self._cuts: dict[Replica, _Cuts] = {}

    def add(self, replica: Replica, age_s: float, by_proxy: bool) -> None:
        self._records.counts["abandoned", replica.index] += 1
        self._ages[replica, by_proxy].append(age_s)

    def note_cut(self, replica: Replica, age_s: float) -> None:
        cuts, now = self._cuts.get(replica), time.monotonic()
        if not cuts or not math.isclose(age_s, cuts.age_s, rel_tol=SAME_AGE):
            self._cuts[replica] = _Cuts(age_s, 1, now)
        elif cuts.last_at <= now - age_s < replica.healthy_at:  # so it was no outage either
            self._cuts[replica] = _Cuts(cuts.age_s, cuts.times + 1, now)
        if self._cuts[replica].times >= CUTS_IN_A_ROW:
            cause = f"loses every request that is silent for {age_s:.1f} s, so only short replies get through"
            cure = "Raise its gateway's time limit or lower the replies' length, and start the proxy again"
            self._sync.watcher.set_aside(replica, f"{cause}. {cure}", Standing.SHUT_OUT)

    def note_answer(self, replica: Replica, age_s: float) -> None:
        """An answer that took longer shows that the cuts were no time limit."""
        if replica in self._cuts and age_s > self._cuts[replica].age_s * (1 + SAME_AGE):
            del self._cuts[replica]

    def report(self) -> None:
        """They go in bursts, so this makes one event of many, and warns once a minute at most."""
        while self._ages:
            (replica, by_proxy), ages = self._ages.popitem()
            how = "taken back by the proxy" if by_proxy else f"cut after up to {max(ages):.1f} s"
            text = f"lost {len(ages)} open rollouts, {how}. Sampling them again favours short replies."
            warning = text if self._sync.fleet.is_news((replica, by_proxy)) else ""
            self._sync.fleet.event("abandoned", replica, rollouts=len(ages), warning=warning)
