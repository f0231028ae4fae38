"""On real runs in bfloat16 with no policy check. tests/benchmarks/replica_kl.py makes them.

The rule was set on the runs of TUNING, all but the short ones. LATER holds the same cases, run again.
"""

import json

import pandas as pd
import pytest

from lorakit.analysis import Run, policy_mismatch
from lorakit.analysis.replicas import STEPS_IN_A_ROW, outliers
from support import ROOT

TUNING = json.loads((ROOT / "tests/stored/replica-tuning.json").read_text())
LATER = json.loads((ROOT / "data/runs/replica-kl.json").read_text())


def run_of(columns, steps=None):
    table = pd.DataFrame(columns, dtype=float)
    return Run("run", table.set_axis(table.index + 1).iloc[:steps])


def stored(case, steps=None):
    return run_of(TUNING[case]["metrics"], steps)


@pytest.mark.parametrize(
    ("case", "by_step"),
    [
        ("base model, seed 0", 20),
        ("base model, seed 1", 20),
        ("base model, seed 2", 24),
        ("frozen at step 4, seed 0", 20),
        ("frozen at step 4, seed 1", 20),
        ("frozen at step 4, seed 2", 23),
        ("frozen at step 40", 61),
        ("base model at 4e-5", 110),
    ],
)
def test_the_replica_with_other_weights_is_named_and_stays_named(case, by_step):
    for run in (stored(case, by_step), stored(case)):
        verdict, reason = policy_mismatch(run)
        assert verdict == "suspected" and "replica 1 " in reason and "replica 0" not in reason


@pytest.mark.parametrize("case", [case for case, run in LATER.items() if isinstance(run, dict)])
def test_later_runs_end_with_the_right_verdict(case):
    verdict, reason = policy_mismatch(run_of(LATER[case]["metrics"]))
    if case.startswith("healthy"):
        assert verdict == "no"
    else:
        assert verdict == "suspected" and reason.startswith("replica 1 ")


@pytest.mark.parametrize("setting", [{"top_p": 0.9}, {"top_k": 1}, {"min_p": 0.1}, {"repetition_penalty": 1.1}])
def test_nobody_is_blamed_where_sampling_biases_the_distance(setting):
    metrics = stored("base model, seed 0").metrics
    verdict, reason = policy_mismatch(Run("run", metrics, {"trl": setting}))
    assert verdict == "unknown" and f"trl.{next(iter(setting))}," in reason and "`kl` are biased" in reason
    all_off = {"top_p": 1, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
    assert policy_mismatch(Run("run", metrics, {"trl": all_off})).verdict == "suspected"


def test_a_slow_run_is_not_cleared_before_its_fault_can_show():
    assert "no" not in {policy_mismatch(stored("base model at 4e-5", steps)).verdict for steps in range(9, 110, 10)}


@pytest.mark.parametrize("seed", range(3))
def test_nobody_is_accused_in_a_healthy_run(seed):
    run = stored(f"healthy, seed {seed}")
    assert len(run.metrics) == 500
    assert outliers(run, confirming_steps=STEPS_IN_A_ROW) == []  # no streak at all, and so none in any prefix
    prefixes = (Run("run", run.metrics[["kl"]].head(steps)) for steps in range(1, 501))
    assert {policy_mismatch(prefix).verdict for prefix in prefixes} == {"unknown", "no"}


@pytest.mark.parametrize("seed", range(3, 13))
def test_luck_in_runs_that_the_rule_was_not_set_on_passes_and_never_asks_for_a_restart(seed):
    run = stored(f"healthy and short, seed {seed}")
    assert policy_mismatch(run).verdict == "no"
    prefixes = (Run("run", run.metrics.head(steps)) for steps in range(20, 60, 4))
    assert not any("Restart" in policy_mismatch(prefix).reason for prefix in prefixes)


@pytest.mark.parametrize(
    ("case", "steps", "verdict"),
    [("healthy and short, seed 5", 13, "unknown"), ("base model at 4e-5", 150, "suspected")],
)
def test_after_a_passed_policy_check_only_a_confirmed_name_changes_the_verdict(case, steps, verdict):
    unprobed = stored(case, steps)
    assert policy_mismatch(unprobed).verdict == "suspected"
    finding = policy_mismatch(Run("run", unprobed.metrics, events=pd.DataFrame([{"event": "serving", "gap": 1.0}])))
    assert finding.verdict == verdict and "times as far from the trainer" in finding.reason


def test_a_restart_is_advised_only_once_enough_steps_bear_the_name_out():
    case = "base model at 4e-5"
    assert "may also be luck" in policy_mismatch(stored(case, 110)).reason
    assert policy_mismatch(stored(case)).reason.endswith("Restart it.")


def fleet(*replicas):
    """Ten like steps. Each replica is (shift, doubt, staleness)."""
    names = ("shift", "doubt", "staleness")
    return run_of(
        {f"{name}/replica_{n}": [row[i]] * 10 for n, row in enumerate(replicas) for i, name in enumerate(names)}
    )


@pytest.mark.parametrize(
    ("replicas", "named"),
    [
        ([(0.3, 9, 2), (0.3, 9, 2), (0.6, 9, 2)], [2]),
        ([(0.9, 9, 2), (0.3, 9, 2), (0.9, 9, 2)], [0, 2]),
        ([(0.3, 9, 2), (None, None, None), (0.6, 9, 2)], [2]),  # one is down
        ([(0.3, 9, 1), (0.6, 9, 2)], []),  # only slower
        ([(0.3, 9, 2), (0.6, 0.2, 2)], []),  # too few real choices
        ([(0.01, 9, 2), (0.03, 9, 2)], []),  # rounding
        ([(0.6, 9, 2)], []),
    ],
)
def test_what_counts_as_standing_out(replicas, named):
    assert [outlier.replica for outlier in outliers(fleet(*replicas))] == named


@pytest.mark.parametrize(("bad_steps", "named"), [(2, []), (4, []), (11, [(1, 13, 2.0, True)])])
def test_a_lucky_streak_is_forgotten_and_a_fault_that_was_mended_is_not(bad_steps, named):
    steady = {f"{name}/replica_{n}": [2.0] * 100 for name in ("shift", "doubt", "staleness") for n in (0, 1)}
    shifts = [2.0] * 10 + [4.0] * bad_steps + [2.0] * (90 - bad_steps)
    assert outliers(run_of(steady | {"shift/replica_1": shifts})) == named
