"""When the report names a replica in replica_kl.py's stored runs, and how often luck alone would make it do so.

In a healthy run it is chance which replica gets which problems. So swapping the two replicas' figures at random
steps gives other runs that could have happened.
"""

import json

import numpy as np
import pandas as pd

from lorakit.analysis import Run
from lorakit.analysis.replicas import STEPS_IN_A_ROW, outliers
from support import ROOT
from support.results import save

SHUFFLES = 200


def shuffled(table, rng):
    swapped = table.rename(columns=lambda name: name.translate(str.maketrans("01", "10")))[table.columns]
    return Run("shuffled", table.mask(pd.Series(rng.random(len(table)) < 0.5, table.index), swapped, axis=0))


def judge(case, table):
    found = {"named": [outlier._asdict() for outlier in outliers(Run(case, table))]}
    if case.startswith("healthy"):
        rng = np.random.default_rng(0)
        runs = [shuffled(table, rng) for _ in range(SHUFFLES)]
        found["shuffles_accused_at_some_step"] = sum(bool(outliers(run, STEPS_IN_A_ROW)) for run in runs) / SHUFFLES
        found["shuffles_accused_at_the_end"] = sum(bool(outliers(run)) for run in runs) / SHUFFLES
    print(case, found)
    return found


if __name__ == "__main__":
    stored = json.loads((ROOT / "data/runs/replica-kl.json").read_text())
    tables = {case: pd.DataFrame(run["metrics"], dtype=float) for case, run in stored.items() if isinstance(run, dict)}
    save("replica-alarms", {case: judge(case, table.set_axis(table.index + 1)) for case, table in tables.items()})
