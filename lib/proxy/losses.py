"""Counts the open rollouts that are thrown away, or lost with a replica."""

from collections import defaultdict

from ..sync import Replica
from ..sync.fleet import Fleet
from .records import Records

OPEN_AFTER_S = 0.5  # a try that fails sooner was turned away, and no token was spent on it


class Losses:
    """Rollouts are lost in bursts, so `report` makes one event of those added since the last."""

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
