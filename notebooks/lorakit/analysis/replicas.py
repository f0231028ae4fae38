"""Compares the replicas with each other. One that serves older weights is further from the trainer than the rest."""

from typing import NamedTuple

import pandas as pd

from .runs import Run

# Set on the runs in tests/stored/replica-tuning.json. The trainer logs `shift` and `doubt`.
FURTHER = 1.25  # times the other replicas' shift
ROUNDING = 0.03  # a smaller difference in shift may come from bfloat16
LEAST_DOUBT = 1.0  # as much as four tokens at even odds
STEPS_IN_A_ROW = 3
CONFIRMING_STEPS = 20


class Outlier(NamedTuple):
    """A replica that stood out, the step at which that became clear, and its shift then as a multiple of the rest's.

    It is `confirmed` once it has stood out in too many steps for a lucky streak.
    """

    replica: int
    step: int
    ratio: float
    confirmed: bool


def fair_steps(run: Run) -> dict[int, pd.DataFrame]:
    """For each replica, its `own` shift and the `others`', at the steps where the two can be compared.

    Those are the steps where its rollouts are no staler than theirs, and both sides had real choices to make.
    """
    shift, doubt, staleness = (_by_replica(run, name) for name in ("shift", "doubt", "staleness"))
    compared = {}
    for replica in shift:
        weights = doubt.drop(columns=replica)
        total = weights.sum(axis=1)
        their_shift = (shift * weights).sum(axis=1) / total
        their_staleness = (staleness * weights).sum(axis=1) / total
        no_staler = staleness[replica] <= their_staleness + 1e-6
        enough = (doubt[replica] >= LEAST_DOUBT) & (total >= LEAST_DOUBT)
        compared[replica] = pd.DataFrame({"own": shift[replica], "others": their_shift})[no_staler & enough]
    return compared


def outliers(run: Run, confirming_steps: int = CONFIRMING_STEPS) -> list[Outlier]:
    """Luck with the problems can make a short streak, so the steps from its start on must bear it out."""
    found = []
    for replica, steps in fair_steps(run).items():
        further = (steps.own > FURTHER * steps.others) & (steps.own > steps.others + ROUNDING)
        for end in further.index[further.rolling(STEPS_IN_A_ROW).sum() == STEPS_IN_A_ROW]:
            streak = steps.loc[:end].tail(STEPS_IN_A_ROW)
            if _ratio(streak) <= _luck(steps.loc[:end].tail(CONFIRMING_STEPS)):
                continue
            since = steps.loc[streak.index[0] :].head(confirming_steps)
            times_further = int(further[since.index].sum())
            if times_further > len(since) / 2 and _ratio(since) > FURTHER:
                confirmed = times_further > confirming_steps / 2
                found.append(Outlier(replica, int(end), _ratio(streak), confirmed))
                break
    return found


def _ratio(steps: pd.DataFrame) -> float:
    return float(steps.own.sum() / steps.others.sum())


def _luck(steps: pd.DataFrame) -> float:
    """The widest swing the other way, beyond rounding. Luck swings both ways, and a fault only one."""
    return float((steps.others / (steps.own + ROUNDING)).max())


def _by_replica(run: Run, name: str) -> pd.DataFrame:
    """A column for each replica that has a shift."""
    shifts = run.metrics.filter(regex=r"^shift/replica_\d+$")
    replicas = [int(column.rpartition("_")[2]) for column in shifts]
    columns = [f"{name}/replica_{replica}" for replica in replicas]
    return run.metrics.reindex(columns=columns).set_axis(replicas, axis=1)
