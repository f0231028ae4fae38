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

Verdict = Literal[
    "trainer-bound", "generation-bound", "capped by requests in flight", "sync-bound", "waiting for rollouts", "unknown"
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


class Diagnosis(NamedTuple):
    verdict: Verdict
    evidence: list[str]
    next: str
    missing: list[str]

    def __str__(self) -> str:
        return "\n  - ".join([f"Bottleneck: {self.verdict}", *self._reasons()]) + f"\n  Next: {self.next}"

    def _reasons(self) -> list[str]:
        return [*self.evidence, *(f"Not in the records: {what}." for what in self.missing)]


def evidence_of(run: Run) -> Evidence:
    """Leaves out the first fifth of the steps, when the queue is still filling."""
    steady = run.metrics.iloc[max(1, len(run.metrics) // 5) :] if len(run.metrics) >= LEAST_STEPS else pd.DataFrame()
    fleet, requests = run.replicas, run.routing.reindex(columns=["time", "seconds", "purpose"])
    if len(fleet) and "time" in steady:
        fleet, requests = (rows[rows.time.between(steady.time.min(), steady.time.max())] for rows in (fleet, requests))
    eval_share = requests.seconds[requests.purpose == "eval"].sum() / (requests.seconds.sum() or 1)
    fleet = fleet.assign(open=fleet.open * (1 - eval_share)) if "open" in fleet else fleet

    def mean(name: str) -> float | None:
        return float(steady[name].mean()) if name in steady and steady[name].notna().any() else None

    def total(name: str, trls: str) -> float | None:
        return float(fleet.groupby("replica")[name].mean().sum()) if len(fleet) and name in fleet else mean(trls)

    def a_step(name: str) -> float | None:
        """For a figure that is logged only when it happens. A row may stand for several steps."""
        return None if mean(name) is None else float(steady[name].sum() / len(steady) / logged_every)

    logged_every = run.metrics.index.to_series().diff().median()
    dropped, trained = a_step("sample/dropped_stale_total"), mean("batch/samples_per_step")
    kv_usage = float(fleet.kv_usage.mean()) if len(fleet) and "kv_usage" in fleet else None
    sync_s = a_step("perf/weight_sync_s")
    if logged_every > 1:  # each row has the mean of its syncs, and not their number
        every, each = run.recipe.get("sync_every"), mean("perf/weight_sync_s")
        sync_s = each / every if each is not None and every else None
    return Evidence(
        train_s=mean("perf/fwd_bwd_s"),
        wait_s=mean("perf/rollout_wait_s"),
        sync_s=sync_s,
        step_s=mean("perf/step_s"),
        backpressure_s=mean("rollout/backpressure_s"),
        in_flight=total("open", "rollout/inflight"),
        in_flight_cap=mean("rollout/concurrency_cap") or run.recipe.get("in_flight"),
        running=total("running", "rollout/vllm_running_requests"),
        waiting=total("waiting", "rollout/vllm_queued_requests"),
        kv_usage=mean("rollout/vllm_kv_cache_usage_frac") if kv_usage is None else kv_usage,
        dropped_share=dropped / (dropped + trained) if dropped and trained else None,
        samples_a_row=mean("batch/samples_per_row"),
        checkpointing=run.recipe.get("gradient_checkpointing"),
        sync=run.recipe.get("sync"),
        lookahead=run.recipe.get("lookahead", 0),
        eval_share=float(eval_share),
        on_a_cpu=run.recipe.get("device") == "cpu" and not any(map(run.recipe.get, ("replica_urls", "token_time_s"))),
    )


def diagnose(source: Run | Evidence) -> Diagnosis:
    if isinstance(source, Run) and len(source.metrics) < LEAST_STEPS:
        return Diagnosis("unknown", [], f"train on, since it takes {LEAST_STEPS} logged steps to tell.", [])
    seen = evidence_of(source) if isinstance(source, Run) else source
    times = {"forward and backward": seen.train_s, "waiting for rollouts": seen.wait_s, "the sync": seen.sync_s}
    missing = [f"the time spent on {what}" for what, seconds in times.items() if seconds is None]
    step_s = max(seen.step_s or 0, sum(filter(None, times.values())))
    shares = "; ".join(f"{what} {s:.2f} s ({s / step_s:.0%})" for what, s in times.items() if s is not None and step_s)
    evidence = [f"A step takes {'' if seen.step_s else 'at least '}{step_s:.2f} s: {shares}."] if shares else []
    if seen.train_s is None or seen.wait_s is None or not step_s:
        advice = f"log TRL's perf/ metrics for at least {LEAST_STEPS} steps."
        return Diagnosis("unknown", evidence, advice, missing)

    sync_share, starved = (seen.sync_s or 0) / step_s, seen.wait_s >= STARVED * (seen.train_s + seen.wait_s)
    sync_bound = sync_share >= SYNC_BOUND and (seen.sync_s or 0) >= seen.wait_s
    if starved and seen.sync != "pause" and not seen.backpressure_s and sync_share >= SYNC_WORTH_A_NOTE:
        sync_bound = False
        if seen.sync:
            evidence.append("The replicas never stop, so a faster sync would only lengthen the wait.")
            sync_share = 0
        else:
            evidence.append("A faster sync helps only if it pauses the replicas, and the records do not say.")
    unblock = "raise max_staleness" if seen.sync == "background" else "set sync=background"
    verdict: Verdict
    if sync_bound:
        verdict, advice = "sync-bound", f"{unblock}, or raise sync_every."
    elif starved:
        verdict, advice = _why_starved(seen, evidence, missing)
    else:
        verdict, advice = "trainer-bound", _faster_trainer(seen)
        evidence.append("Rollouts are ready when the trainer asks, so more replicas would not help.")
    if verdict != "sync-bound" and sync_share >= SYNC_WORTH_A_NOTE:
        advice += f" The sync also takes {sync_share:.0%} of the time: {unblock}."
    if (seen.dropped_share or 0) >= 0.05:
        evidence.append(f"{seen.dropped_share:.0%} of the rollouts are dropped as stale.")
        advice = f"stop that waste: lower queue_size and in_flight, or raise max_staleness. Then {advice}"
    return Diagnosis(verdict, evidence, advice, missing)


def _why_starved(seen: Evidence, evidence: list[str], missing: list[str]) -> tuple[Verdict, str]:
    if seen.running is None or seen.waiting is None:
        missing.append("the replicas' running and waiting requests, which tell full replicas from too few requests")
        return "waiting for rollouts", "double in_flight, which is free. If that gains nothing, add a replica."
    cache = "" if seen.kv_usage is None else f", with {seen.kv_usage:.0%} of the KV cache in use"
    evidence.append(f"The replicas run {seen.running:.0f} requests, and {seen.waiting:.0f} wait behind them{cache}.")
    evidence += [f"{seen.eval_share:.0%} of them are evaluation's."] if seen.eval_share >= 0.05 else []
    if seen.waiting > QUEUED * (seen.running + seen.waiting) or (seen.kv_usage or 0) >= KV_FULL:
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
        return "use a GPU, or shorten the prompts and replies. More lookahead would make the rollouts older."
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
