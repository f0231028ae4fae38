"""Says what limits a run's speed, on what evidence, and which setting to change next."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import pandas as pd

from .runs import Run

SYNC_BOUND = 1 / 3  # of the wall clock
SYNC_WORTH_A_NOTE = 0.1
STARVED = 0.1  # of the time spent training or waiting for rollouts
QUEUED = 0.1  # of the requests at the replicas
KV_FULL = 0.9
AT_THE_CAP = 0.8
LEAST_STEPS = 5
MUCH_DROPPED = 0.05  # of the rollouts

Bottleneck = Literal[
    "trainer-bound",
    "generation-bound",
    "capped by requests in flight",
    "sync-bound",
    "waiting for rollouts",
    "unknown",
]


@dataclass(frozen=True)
class Evidence:
    """Means over a run's steady part. Times are seconds a step. None is a figure that the records lack."""

    train_s: float | None = None
    wait_s: float | None = None
    sync_s: float | None = None
    step_s: float | None = None  # all of the above and the rest
    backpressure_s: float | None = None
    in_flight: float | None = None
    in_flight_cap: float | None = None
    running: float | None = None  # requests in the replicas' batches
    waiting: float | None = None  # and queued behind them
    kv_usage: float | None = None
    dropped_share: float | None = None
    samples_a_row: float | None = None
    checkpointing: bool | None = None
    sync: str | None = None
    lookahead: int = 0
    eval_share: float = 0.0  # of the replicas' requests. `in_flight` counts only the rest
    on_a_cpu: bool = False  # the trainer and the replicas, on the same one
    logged_steps: int = LEAST_STEPS


class Diagnosis(NamedTuple):
    """The bottleneck, the sentences that show it, what to change next, and what the records lack."""

    verdict: Bottleneck
    evidence: list[str]
    next: str
    missing: list[str]

    @property
    def reasons(self) -> list[str]:
        return [*self.evidence, *(f"Not in the records: {what}." for what in self.missing)]

    def __str__(self) -> str:
        reasons = "".join(f"\n  - {reason}" for reason in self.reasons)
        return f"Bottleneck: {self.verdict}{reasons}\n  Next: {self.next}"


def evidence_of(run: Run) -> Evidence:
    """Leaves out the first fifth of the steps, when the queue is still filling."""
    steady = run.metrics.iloc[len(run.metrics) // 5 :]
    fleet = _during(steady, run.replicas)
    eval_share = _share_of_evaluation(_during(steady, run.routing))
    if "open" in fleet:
        fleet = fleet.assign(open=fleet.open * (1 - eval_share))
    steps_a_row = run.metrics.index.to_series().diff().median() if len(run.metrics) > 1 else 1

    def mean(name: str) -> float | None:
        return _mean(steady, name)

    def over_the_fleet(name: str, trls_name: str) -> float | None:
        if len(fleet) and name in fleet:
            return float(fleet.groupby("replica")[name].mean().sum())
        return mean(trls_name)

    def a_step(name: str) -> float | None:
        """For a figure that is logged only when it happens."""
        return None if mean(name) is None else float(steady[name].sum() / len(steady) / steps_a_row)

    sync_s = a_step("perf/weight_sync_s")
    if steps_a_row > 1:  # each row has the mean of its syncs, and not their number
        one_sync_s, sync_every = mean("perf/weight_sync_s"), run.recipe.get("sync_every")
        sync_s = one_sync_s / sync_every if one_sync_s is not None and sync_every else None
    dropped, trained = a_step("sample/dropped_stale_total"), mean("batch/samples_per_step")
    kv_usage = _mean(fleet, "kv_usage")
    replicas_are_apart = run.recipe.get("replica_urls") or run.recipe.get("token_time_s")
    return Evidence(
        train_s=mean("perf/fwd_bwd_s"),
        wait_s=mean("perf/rollout_wait_s"),
        sync_s=sync_s,
        step_s=mean("perf/step_s"),
        backpressure_s=mean("rollout/backpressure_s"),
        in_flight=over_the_fleet("open", "rollout/inflight"),
        in_flight_cap=mean("rollout/concurrency_cap") or run.recipe.get("in_flight"),
        running=over_the_fleet("running", "rollout/vllm_running_requests"),
        waiting=over_the_fleet("waiting", "rollout/vllm_queued_requests"),
        kv_usage=mean("rollout/vllm_kv_cache_usage_frac") if kv_usage is None else kv_usage,
        dropped_share=dropped / (dropped + trained) if dropped and trained else None,
        samples_a_row=mean("batch/samples_per_row"),
        checkpointing=run.recipe.get("gradient_checkpointing"),
        sync=run.recipe.get("sync"),
        lookahead=run.recipe.get("lookahead", 0),
        eval_share=eval_share,
        on_a_cpu=run.recipe.get("device") == "cpu" and not replicas_are_apart,
        logged_steps=len(run.metrics),
    )


def _mean(table: pd.DataFrame, name: str) -> float | None:
    return float(table[name].mean()) if name in table and table[name].notna().any() else None


def _during(steps: pd.DataFrame, records: pd.DataFrame) -> pd.DataFrame:
    if "time" not in steps or "time" not in records:
        return records
    return records[records.time.between(steps.time.min(), steps.time.max())]


def _share_of_evaluation(routing: pd.DataFrame) -> float:
    requests = routing.reindex(columns=["seconds", "purpose"])
    evaluating_s = requests.seconds[requests.purpose == "eval"].sum()
    return float(evaluating_s / (requests.seconds.sum() or 1))


def diagnose(source: Run | Evidence) -> Diagnosis:
    """What limits a run's speed. docs/analysis.md has the questions in order."""
    seen = evidence_of(source) if isinstance(source, Run) else source
    times = {"forward and backward": seen.train_s, "waiting for rollouts": seen.wait_s, "the sync": seen.sync_s}
    known = {what: seconds for what, seconds in times.items() if seconds is not None}
    missing = [f"the time spent on {what}" for what in times if what not in known]
    step_s = max(seen.step_s or 0, sum(known.values()))
    evidence = []
    if known and step_s:
        shares = "; ".join(f"{what} {seconds:.2f} s ({seconds / step_s:.0%})" for what, seconds in known.items())
        evidence.append(f"A step takes {'' if seen.step_s else 'at least '}{step_s:.2f} s: {shares}.")
    if seen.train_s is None or seen.wait_s is None or not step_s or seen.logged_steps < LEAST_STEPS:
        advice = f"it takes {LEAST_STEPS} logged steps with TRL's perf/ metrics to tell."
        return Diagnosis("unknown", evidence, advice, missing)

    sync_s = seen.sync_s or 0
    sync_share = sync_s / step_s
    sync_bound = sync_share >= SYNC_BOUND and sync_s >= seen.wait_s
    starved = seen.wait_s >= STARVED * (seen.train_s + seen.wait_s)
    replicas_may_never_stop = seen.sync != "pause" and not seen.backpressure_s
    if starved and replicas_may_never_stop and sync_share >= SYNC_WORTH_A_NOTE:
        sync_bound = False
        if seen.sync:
            evidence.append("The replicas never stop, so a faster sync would only lengthen the wait.")
            sync_share = 0
        else:
            evidence.append("A faster sync helps only if it pauses the replicas, and the records do not say.")

    unblock = "raise max_staleness" if seen.sync == "background" else "set sync=background"
    verdict: Bottleneck
    if sync_bound:
        verdict, advice = "sync-bound", f"{unblock}, or raise sync_every."
    elif starved:
        verdict, advice = _why_starved(seen, evidence, missing)
    else:
        verdict, advice = "trainer-bound", _faster_trainer(seen)
        evidence.append("Rollouts are ready when the trainer asks, so more replicas would not help.")

    if not sync_bound and sync_share >= SYNC_WORTH_A_NOTE:
        advice += f" The sync also takes {sync_share:.0%} of the time: {unblock}."
    if (seen.dropped_share or 0) >= MUCH_DROPPED:
        evidence.append(f"{seen.dropped_share:.0%} of the rollouts are dropped as stale.")
        advice = f"stop that waste: lower queue_size and in_flight, or raise max_staleness. Then {advice}"
    return Diagnosis(verdict, evidence, advice, missing)


def _why_starved(seen: Evidence, evidence: list[str], missing: list[str]) -> tuple[Bottleneck, str]:
    """Adds what it finds to `evidence`, and what it lacks to `missing`."""
    if seen.running is None or seen.waiting is None:
        missing.append("the replicas' running and waiting requests, which tell full replicas from too few requests")
        return "waiting for rollouts", "double in_flight, which is free. If that gains nothing, add a replica."

    cache = "" if seen.kv_usage is None else f" {seen.kv_usage:.0%} of the KV cache is in use."
    evidence.append(f"Requests at the replicas: {seen.running:.0f} running, and {seen.waiting:.0f} waiting.{cache}")
    if seen.eval_share >= 0.05:
        evidence.append(f"{seen.eval_share:.0%} of the requests are evaluation's.")
    has_a_queue = seen.waiting > QUEUED * (seen.running + seen.waiting)
    if has_a_queue or (seen.kv_usage or 0) >= KV_FULL:
        return "generation-bound", "raise replicas, or max_num_seqs if the KV cache has room."

    if seen.in_flight is None or seen.in_flight_cap is None:
        missing.append("the cap on requests in flight")
        return "waiting for rollouts", "the replicas have room, so raise in_flight."
    evidence.append(f"Training has {seen.in_flight:.0f} requests in flight, of {seen.in_flight_cap:.0f} allowed.")
    if seen.in_flight < AT_THE_CAP * seen.in_flight_cap:
        return "waiting for rollouts", _shorter_wait(seen)
    otherwise = "If tokens a second do not rise with it, the replicas are out of compute: add one."
    return "capped by requests in flight", f"set in_flight={2 * round(seen.in_flight_cap)}. {otherwise}"


def _shorter_wait(seen: Evidence) -> str:
    if seen.eval_share > 0.25:
        return "evaluate less often, or with fewer problems or eval_samples."
    if seen.lookahead and seen.on_a_cpu:
        return (
            "use a GPU, or shorten the prompts and replies. On one shared CPU, more lookahead only ages the rollouts."
        )
    if seen.lookahead:
        return f"set lookahead={seen.lookahead + 1}, for less waiting and older rollouts."
    return "neither replicas nor the cap hold it back. Time your reward: rollout/score_s."


def _faster_trainer(seen: Evidence) -> str:
    if seen.on_a_cpu and not seen.checkpointing:
        return "use a GPU, shorten the prompts and replies, or set skip_zero_advantages=true if it is off."
    if seen.samples_a_row is not None and seen.samples_a_row < 2:
        return "pack several samples into each row: set token_budget to a few times context, and lower accumulation."
    if seen.checkpointing:
        return "set gradient_checkpointing=false, if the activations fit."
    return "make the step cheaper with skip_zero_advantages=true and, on a GPU, fast_step=true; or add ranks."
