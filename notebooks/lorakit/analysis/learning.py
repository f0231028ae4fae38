"""Questions about a run's curves: is there a signal, did the right policy sample, and is it the published curve?"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import pandas as pd

from lorasync.sync.policy_check import NOISE_16_BIT

from ..trl_fields import SAMPLING
from .averages import CUT_OFF, NO_ADVANTAGE, ends, mean_over
from .replicas import STEPS_IN_A_ROW, outliers
from .runs import Run

# Run 1 of huggingface.co/blog/asyncgrpo-lora-hfjobs: the mean reward of each 50 steps.
PUBLISHED_CURVE = (0.151, 0.208, 0.290, 0.350, 0.375, 0.404, 0.402, 0.427, 0.425, 0.445)
BIN_STEPS = 50
# An independent reproduction is within 0.012 of it throughout, and the published run 5 ends 0.022 below run 1.
TOLERANCE = 0.03
PUBLISHED_TASK = {"model": "Qwen/Qwen2.5-Math-1.5B", "dataset": "sail/Sanity-Test-R1D-1.5B", "reward": "boxed"}
OTHER_GRADER = (
    "This kit's grader is not the published run's, which accepts some wrong answers and misses some right ones. "
    "How far that moves the curve is unknown."
)

# Rules of thumb, set on the toy task's healthy and sabotaged runs. Less than this may be rounding in 16 bits.
CLEARLY_APART = {"kl": 0.003, "logp_difference": 0.03}
GROWTH = 4
STEPS_TO_SEE_GROWTH = 30
# Growth alone made three of ten healthy runs suspected between steps 30 and 38, while they learned fastest.
STEPS_TO_DOUBT_THE_CHECK = 40
# At a learning rate of 4e-5, shift stayed under this, and a replica on the base model took 110 steps to show.
SLOW_SHIFT = 0.1
SLOW_STEPS = 150

RECENT_STEPS = 10
NEARLY_ALL = 0.98


class Finding(NamedTuple):
    """The answer to a question about a run, and why."""

    verdict: Literal["yes", "no", "suspected", "so far", "unknown"]
    reason: str


def equal_rewards(run: Run) -> Finding:
    """Whether every recent group had equal rewards, and so no gradient, in a run that has not mastered its task."""
    metrics, unit = run.metrics, "rollouts"
    if run.series(NO_ADVANTAGE).empty:  # TRL alone logs only the spread
        flat_steps = (run.series("reward_std") == 0).astype(float)
        metrics, unit = pd.DataFrame({NO_ADVANTAGE: flat_steps}), "steps"
    steps = metrics[NO_ADVANTAGE].dropna().index
    if len(steps) < 3:
        return Finding("unknown", "it takes the spread of the rewards in at least three steps.")

    later_half = max(3, len(steps) // 2)
    recent = mean_over(metrics, NO_ADVANTAGE, steps[-min(RECENT_STEPS, later_half) :])
    if recent.mean < NEARLY_ALL:
        return Finding("no", f"In {recent.steps}, {1 - recent.mean:.0%} of the {unit} gave a gradient.")
    fact = f"In {recent.steps} the rollouts of a group scored alike, which gives no gradient."
    had_a_signal = mean_over(metrics, NO_ADVANTAGE, steps).mean < NEARLY_ALL
    if had_a_signal and _has_risen_to_its_top(run):
        return Finding("no", f"{fact} The reward has risen to its top, so these problems have no more to teach.")
    return Finding("yes", f"{fact} {_why_equal(run, recent.first)}")


def _has_risen_to_its_top(run: Run) -> bool:
    stretches = ends(run.metrics, "reward")
    if not stretches:
        return False
    early, late = stretches
    return late.mean - early.mean > 0.9 * (run.series("reward").max() - early.mean)


def _why_equal(run: Run, since: int) -> str:
    recent = run.metrics.loc[since:].reindex(columns=["reward", CUT_OFF])
    rewards = recent.reward.dropna()
    if rewards.empty:
        return "No reward was logged: it may return None for every reply."
    steps = recent[CUT_OFF].dropna().index
    cut_off = mean_over(run.metrics, CUT_OFF, steps).mean if len(steps) else 0
    if cut_off > 0.5:
        limit = f" of {run.recipe['max_tokens']} tokens" if "max_tokens" in run.recipe else ""
        return f"{cut_off:.0%} of the replies are cut off at the limit{limit}: raise `max_tokens`."
    if rewards.round(6).nunique() > 1:
        return "The reward differs only between problems: check that it reads the reply, or raise `temperature`."
    if rewards.max() <= 0:
        return "No reply earns a reward. Read some: the reward may want another format, or the problems are too hard."
    return f"Every reply scores {rewards.max():g}: the problems are too easy, or the reward accepts anything."


def policy_mismatch(run: Run) -> Finding:
    """Staleness keeps trainer and replicas a steady distance apart. A replica stuck on the base model falls behind."""
    return _barred(run) or _biased_by_sampling(run) or _from_each_replica(run) or _from_all_replicas(run)


def _barred(run: Run) -> Finding | None:
    events = run.events.reindex(columns=["event", "replica", "name"])
    barred = events[events.event == "barred"]
    if barred.empty:
        return None
    replicas = ", ".join(str(int(index)) for index in sorted(barred.replica.unique()))
    found = f"the policy check found replica {replicas} serving the base model"
    return Finding(
        "yes", f"{found}, for {barred.name.nunique()} versions. It was kept from their rollouts. Restart it."
    )


def _biased_by_sampling(run: Run) -> Finding | None:
    trl = run.recipe.get("trl", {})
    keys = [f"trl.{key}" for key, off in SAMPLING.items() if trl.get(key) not in (off, None, 0, -1)]
    if not keys:
        return None
    reason = f"with {' and '.join(keys)}, the replicas report other probabilities than the trainer computes"
    return Finding("unknown", f"{reason}. So `ratio` and `kl` are biased, and say nothing of any replica.")


def _from_each_replica(run: Run) -> Finding | None:
    found = outliers(run)
    if not found:
        return None
    comparisons = "; ".join(
        f"replica {outlier.replica} was {outlier.ratio:.1f} times as far from the trainer as the others, "
        f"in {STEPS_IN_A_ROW} comparisons in a row up to step {outlier.step}"
        for outlier in found
    )
    named = f"{comparisons}. It may serve the base model or an old adapter."
    confirmed = [outlier.confirmed for outlier in found]
    if all(confirmed):
        return Finding("suspected", f"{named} Restart it.")
    unsure = f"{named} It may also be luck, so look again in {RECENT_STEPS} steps."
    if _probed(run) and not any(confirmed):  # then luck is the likelier cause
        verdict, reason = _from_all_replicas(run)
        return Finding(verdict, f"{reason} The policy check passed, but {unsure}")
    return Finding("suspected", unsure)


def _probed(run: Run) -> bool:
    """Whether the policy check could tell the adapter from the base model."""
    return "gap" in run.events and bool((run.events.gap > NOISE_16_BIT).any())


def _from_all_replicas(run: Run) -> Finding:
    """What the mean over all rollouts says. It names nobody, but also sees a fault that every replica has."""
    name = next((name for name in CLEARLY_APART if len(run.series(name))), None)
    if name is None:
        return Finding("unknown", "the records hold no `kl`, and `ratio` is near 1 whichever policy sampled.")
    gaps = run.series(name)
    check = "Check each replica's model, adapter and --logprobs-mode."
    # The kit's trainer measures this itself, against a limit that suits its precision, and stops if it fails.
    start_was_checked = "first_step/gap" in run.metrics
    if not start_was_checked and gaps.index[0] == 1 and gaps.iloc[0] > CLEARLY_APART[name]:
        fact = f"`{name}` is {gaps.iloc[0]:.2g} at step 1, when trainer and replicas hold the same weights."
        causes = "The trainer may compute this model wrongly, as it does with dropout or scaled logits."
        return Finding("suspected", f"{fact} {causes} Or the replicas differ. {check}")

    probed = _probed(run)
    if len(gaps) < STEPS_TO_SEE_GROWTH:
        passed = "the policy check found no fault. " if probed else ""
        return Finding("unknown", f"{passed}`{name}` starts low, but {len(gaps)} steps are too few to see it grow.")

    # The lowest values come just after a sync, where staleness adds least.
    third = len(gaps) // 3
    early = gaps.iloc[third // 3 : third].quantile(0.1)
    late = gaps.iloc[-third:].quantile(0.1)
    reason = f"the 10th percentile of `{name}` is {early:.2g} early in the run and {late:.2g} in its last third"
    growing = late > GROWTH * early
    if growing and late > CLEARLY_APART[name]:
        if probed and len(gaps) < STEPS_TO_DOUBT_THE_CHECK:
            return Finding("unknown", f"{reason}. The policy check found no fault, so more steps must tell.")
        return Finding("suspected", f"{reason}. {check}")
    if probed:
        return Finding("no", f"{reason}.")

    if growing:
        return Finding("unknown", f"{reason}. It is small but growing, as in any young run, so more steps must tell.")
    usual_shift = run.metrics.filter(like="shift/replica_").max(axis=1).median()
    if usual_shift < SLOW_SHIFT and run.last_step < SLOW_STEPS:
        return Finding("unknown", f"the policy moves so slowly that a stuck replica may hide for {SLOW_STEPS} steps.")
    return Finding("no", f"{reason}.")


def binned(rewards: pd.Series, steps: int = BIN_STEPS) -> pd.Series:
    """The mean of each whole stretch of `steps` steps, indexed by its last step.

    Every step counts alike, since the published curve is a mean of steps too.
    """
    if rewards.empty:
        return rewards
    last_steps = (rewards.index + steps - 1) // steps * steps
    means = rewards.groupby(last_steps).mean()
    return means[means.index <= rewards.index.max()]


def other_task(run: Run) -> list[str]:
    """The keys in which the run's recipe differs from the published task."""
    return [key for key, value in PUBLISHED_TASK.items() if run.recipe.get(key, value) not in (value, [value])]


def reproduces(run: Run, curve: Sequence[float] = PUBLISHED_CURVE, *, published_task: bool = False) -> Finding:
    """Whether every 50 steps' mean reward is within TOLERANCE of the published run's.

    The curve applies if the run's recipe names the published task, or if the caller says so or brings a curve.
    """
    if (other := other_task(run)) and not published_task:
        return Finding("unknown", f"this run has another {' and '.join(other)}, so the curve does not apply.")
    if not run.recipe and not published_task and curve is PUBLISHED_CURVE:
        say_so = "If it is the published one, pass `--published-task`, or `published_task=True` in Python."
        return Finding("unknown", f"a bare log does not say what its task was. {say_so}")

    last_steps = [BIN_STEPS * (number + 1) for number in range(len(curve))]
    off = (binned(run.series("reward")) - pd.Series(curve, last_steps)).dropna()
    if off.empty:
        return Finding("unknown", f"it takes the reward of at least {BIN_STEPS} steps.")
    worst = off.abs().idxmax()
    reason = f"at worst it is off by {off[worst]:+.3f}, in the {BIN_STEPS} steps to {worst} ({TOLERANCE} is allowed)"
    if abs(off[worst]) > TOLERANCE:
        return Finding("no", f"{reason}. {OTHER_GRADER}")
    if len(off) < len(curve):
        return Finding("so far", f"{reason}, with {len(off)} of the {len(curve)} stretches there. {OTHER_GRADER}")
    return Finding("yes", f"{reason}. {OTHER_GRADER}")
