"""On real local runs, each built to have one bottleneck. tests/benchmarks/bottlenecks.py makes them."""

import dataclasses
import json

import pandas as pd
import pytest

from lorakit.analysis import Evidence, Run, diagnose, load_run, policy_mismatch, reproduces
from lorakit.analysis.learning import PUBLISHED_CURVE, PUBLISHED_TASK
from lorasync.cli import main
from support import ROOT

RUNS = ROOT / "data/runs"


def by_step(columns, **parts):
    table = pd.DataFrame(columns)
    return Run("run", table.set_axis(table.index + 1), **parts)


@pytest.mark.parametrize(
    ("name", "verdict", "setting"),
    [
        ("trainer-bound", "trainer-bound", "skip_zero_advantages"),
        ("capped", "capped by requests in flight", "in_flight=48"),
        ("generation-bound", "generation-bound", "raise replicas"),
        ("sync-bound", "sync-bound", "sync=background"),
        ("three-replicas", "capped by requests in flight", "in_flight=80"),
        ("one-small-replica", "generation-bound", "raise replicas"),
        ("double-batch", "trainer-bound", "skip_zero_advantages"),
        ("late-background", "trainer-bound", "skip_zero_advantages"),
    ],
)
def test_each_bottleneck_is_told_apart(name, verdict, setting):
    found = diagnose(load_run(RUNS / "bottlenecks" / name))
    assert (found.verdict, found.missing) == (verdict, []) and setting in found.next


@pytest.mark.parametrize("name", ["capped", "generation-bound"])
def test_without_the_replicas_records_it_says_what_is_missing(name):
    found = diagnose(load_run(RUNS / "bottlenecks" / name / "metrics.jsonl"))
    assert found.verdict == "waiting for rollouts" and "replicas' running and waiting" in str(found)


def test_trl_1_20s_own_replica_figures_are_enough():
    times = {"perf/fwd_bwd_s": 1.0, "perf/rollout_wait_s": 1.0, "perf/weight_sync_s": 0.1, "rollout/inflight": 64}
    fleet = {"rollout/vllm_running_requests": 64, "rollout/concurrency_cap": 64}
    for queued, verdict in ((0, "capped by requests in flight"), (30, "generation-bound")):
        assert diagnose(by_step([times | fleet | {"rollout/vllm_queued_requests": queued}] * 10)).verdict == verdict


def starved(**parts):
    """Ten steps that wait half of the time, with 60 requests open."""
    steps = [{"time": step, "perf/fwd_bwd_s": 0.5, "perf/rollout_wait_s": 0.5} for step in range(10)]
    fleet = pd.DataFrame([{"time": step, "replica": 0, "open": 60, "running": 60, "waiting": 0} for step in range(10)])
    return by_step(steps, replicas=fleet, **parts)


def test_an_evaluations_requests_do_not_count_towards_the_cap():
    training = [{"time": step, "seconds": 2.0} for step in range(10)]
    evaluation = [{"time": step, "seconds": 1.0, "purpose": "eval"} for step in range(10)]
    before_the_first_step = [{"time": -1, "seconds": 99.0, "purpose": "eval"}]

    def found(rows):
        return diagnose(starved(recipe={"in_flight": 64}, routing=pd.DataFrame(rows)))

    assert found(training + before_the_first_step).verdict == "capped by requests in flight"
    assert found(training + evaluation).verdict == "waiting for rollouts"
    assert "40 requests in flight, of 64" in str(found(training + evaluation))
    assert found(training + evaluation).next.startswith("evaluate less often")


def test_a_run_on_one_cpu_is_not_told_to_add_ranks_or_age():
    recipe = {"device": "cpu", "lookahead": 1, "in_flight": 128}
    assert diagnose(starved(recipe=recipe)).next.startswith("use a GPU")
    assert "lookahead=2" in diagnose(starved(recipe=recipe | {"replica_urls": ["http://replica"]})).next
    busy = by_step([{"perf/fwd_bwd_s": 5, "perf/rollout_wait_s": 0, "batch/samples_per_row": 1}] * 10, recipe=recipe)
    assert diagnose(busy).next.startswith("use a GPU")


def test_a_log_of_every_tenth_step_does_not_make_up_the_syncs_share():
    run = load_run(RUNS / "bottlenecks/sync-bound")
    rows = run.metrics.rolling(4, min_periods=1).mean().iloc[3::4]
    assert diagnose(dataclasses.replace(run, metrics=rows)).verdict == "sync-bound"
    assert "the time spent on the sync" in diagnose(Run("no recipe", rows)).missing


def test_a_run_that_is_too_short_to_judge_is_told_so():
    run = load_run(RUNS / "bottlenecks/sync-bound")
    found = diagnose(dataclasses.replace(run, metrics=run.metrics.head(2)))
    assert found.verdict == "unknown" and "5 logged steps" in found.next and not found.missing


def test_missing_times_slow_rewards_and_waste_are_named():
    assert diagnose(Evidence(train_s=4.6, sync_s=1.4)).verdict == "unknown"
    idle = Evidence(train_s=1, wait_s=3, sync_s=0, running=5, waiting=0, in_flight=5, in_flight_cap=64)
    assert "Time your reward" in diagnose(idle).next
    assert "lower queue_size" in diagnose(dataclasses.replace(idle, dropped_share=0.3)).next


@pytest.mark.parametrize("steps", [40, 60, 80, 100])
def test_a_sabotaged_run_is_flagged_by_its_kl(steps):
    sabotaged = json.loads((RUNS / "sabotage.json").read_text())["unchecked"]["metrics"]
    assert policy_mismatch(by_step({"kl": sabotaged["kl"][:steps]})).verdict == "suspected"
    assert policy_mismatch(by_step({"ratio": sabotaged["ratio"]})).verdict == "unknown"


def test_a_sabotaged_run_is_never_cleared_wherever_it_stops():
    kl = json.loads((RUNS / "sabotage.json").read_text())["unchecked"]["metrics"]["kl"]
    verdicts = {policy_mismatch(by_step({"kl": kl[:steps]})).verdict for steps in range(1, 101)}
    assert verdicts == {"unknown", "suspected"}


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_run_is_not_flagged_wherever_it_stops(seed):
    kl = json.loads((RUNS / "long-run.json").read_text())[f"seed {seed}"]["metrics"]["kl"]
    verdicts = {policy_mismatch(by_step({"kl": kl[:steps]})).verdict for steps in range(5, 501)}
    assert verdicts == {"unknown", "no"}


def test_a_model_whose_kl_is_high_but_steady_is_not_flagged():
    kl = json.loads((RUNS / "pretrained.json").read_text())["metrics"]["kl"]
    assert {policy_mismatch(by_step({"kl": kl[:steps]})).verdict for steps in range(30, 41)} == {"no"}


def test_after_a_passed_policy_check_a_growing_kl_takes_40_steps_to_be_suspected():
    kl, passed = [1e-4] * 15 + [0.01] * 25, pd.DataFrame([{"event": "serving", "gap": 1.0}])
    found = [policy_mismatch(by_step({"kl": kl[:steps]}, events=passed)) for steps in (24, 30, 40)]
    assert [finding.verdict for finding in found] == ["unknown", "unknown", "suspected"]
    assert "the policy check found no fault" in found[0].reason
    assert policy_mismatch(by_step({"kl": kl[:30]})).verdict == "suspected"


def test_the_policy_checks_finding_and_a_wrong_start_are_flagged():
    events = pd.DataFrame([{"event": "barred", "replica": 1, "name": "v2"}, {"event": "published", "name": "v2"}])
    assert "replica 1 " in policy_mismatch(by_step({"kl": [0.0]}, events=events)).reason
    wrong_start = policy_mismatch(by_step({"logp_difference": [0.2, 0.2]}))
    assert wrong_start.verdict == "suspected" and "The trainer may compute this model wrongly" in wrong_start.reason
    assert policy_mismatch(by_step({"kl": [0.004], "first_step/gap": [0.004]})).verdict == "unknown"


@pytest.mark.parametrize(
    ("shift", "steps", "recipe", "verdict"),
    [
        (0.02, 500, PUBLISHED_TASK, "yes"),
        (0.02, 500, PUBLISHED_TASK | {"reward": ["boxed"]}, "yes"),
        (-0.05, 500, PUBLISHED_TASK, "no"),
        (0, 220, PUBLISHED_TASK, "so far"),
        (0, 49, PUBLISHED_TASK, "unknown"),
        (0.5, 50, {}, "unknown"),
        (0, 500, {"model": "toy"}, "unknown"),
    ],
)
def test_reproducing_the_published_curve(shift, steps, recipe, verdict):
    rewards = [PUBLISHED_CURVE[step // 50] + shift for step in range(steps)]
    found = reproduces(by_step({"reward": rewards}, recipe=recipe))
    assert found.verdict == verdict and ("grader" in found.reason) == (verdict != "unknown")


def test_a_bare_log_is_compared_when_the_user_says_what_it_is():
    run = by_step({"reward": [0.6] * 50})
    assert reproduces(run, published_task=True).verdict == "no"
    assert reproduces(run, curve=[0.6]).verdict == "yes"


def test_the_command_writes_figures_even_from_rewards_alone(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("step,reward\n1,-3\n2,4\n")
    assert main(["report", str(tmp_path / "a.csv")]) == 0
    assert "Bottleneck: unknown" in capsys.readouterr().out
    written = {file.name for file in (tmp_path / "a-report").glob("[!.]*")}
    assert written == {"report.html", "report.txt", "report.md", "learning.png", "speed.png"}
    assert main(["report", str(tmp_path / "a-report")]) == 2
