"""Questions about a run's curves: is there a signal, did the right policy sample, and is it the published curve?"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import pandas as pd

from lorasync.sync.policy_check import NOISE_16_BIT

from ..trl_fields import SAMPLING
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
# At a learning rate of 4e-5, shift stayed under this, and a replica on the base model took 110 steps to show.
SLOW_SHIFT, SLOW_STEPS = 0.1, 150

RECENT_STEPS = 10
NEARLY_ALL = 0.98


class Finding(NamedTuple):
    """The answer to a question about a run, and why."""

    verdict: Literal["yes", "no", "suspected", "so far", "unknown"]
    reason: str


def equal_rewards(run: Run) -> Finding:
    """Whether every recent group had equal rewards, and so no gradient, in a run that has not mastered its task."""
    shares, unit = run.series("batch/equal_reward_frac"), "rollouts"
    if shares.empty:
        shares, unit = run.series("reward_std") == 0, "steps"
    recent, rewards = shares.tail(RECENT_STEPS), run.series("reward")
    if len(recent) < 3:
        return Finding("unknown", "it takes the spread of the rewards in at least three steps.")
    if recent.mean() < NEARLY_ALL:
        return Finding("no", f"{1 - recent.mean():.0%} of the recent {unit} gave a gradient.")
    fact = f"In the last {len(recent)} steps the rollouts of a group scored alike, which gives no gradient."
    early, late = rewards.head(RECENT_STEPS).mean(), rewards.tail(RECENT_STEPS).mean()
    risen_to_its_top = late - early > 0.9 * (rewards.max() - early)
    if risen_to_its_top and shares.mean() < NEARLY_ALL:
        return Finding("no", f"{fact} The reward has risen to its top, so these problems have no more to teach.")
    return Finding("yes", f"{fact} {_why_equal(run)}")


def _why_equal(run: Run) -> str:
    recent = run.metrics.tail(RECENT_STEPS).reindex(columns=["reward", "completions/clipped_ratio"])
    cut_off, rewards = recent["completions/clipped_ratio"].mean(), recent.reward.dropna()
    if rewards.empty:
        return "No reward was logged: it may return None for every reply."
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
    if len(run.events) and len(barred := run.events[run.events.event == "barred"]):
        replicas = ", ".join(str(int(index)) for index in sorted(barred.replica.unique()))
        reason = f"the policy check found replica {replicas} serving the base model, for {barred.name.nunique()}"
        return Finding("yes", f"{reason} versions. It was kept from their rollouts. Restart it.")
    trl = run.recipe.get("trl", {})
    if keys := [f"trl.{key}" for key, off in SAMPLING.items() if trl.get(key) not in (off, None, 0, -1)]:
        reason = f"with {' and '.join(keys)}, the replicas report other probabilities than the trainer computes"
        return Finding("unknown", f"{reason}. So `ratio` and `kl` are biased, and say nothing of any replica.")
    found = outliers(run)
    if not found:
        return _from_all_replicas(run)
    comparisons = "; ".join(
        f"replica {replica} was {ratio:.1f} times as far from the trainer as the others, in {STEPS_IN_A_ROW} "
        f"comparisons in a row up to step {step}"
        for replica, step, ratio, _ in found
    )
    named = f"{comparisons}. It may serve the base model or an old adapter."
    if all(outlier.confirmed for outlier in found):
        return Finding("suspected", f"{named} Restart it.")
    unsure = f"{named} It may also be luck, so look again in {RECENT_STEPS} steps."
    if _probed(run) and not any(outlier.confirmed for outlier in found):  # then luck is the likelier cause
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
    gaps, check = run.series(name), "Check each replica's model, adapter and --logprobs-mode."
    if gaps.index[0] == 1 and gaps.iloc[0] > CLEARLY_APART[name]:
        reason = f"`{name}` is {gaps.iloc[0]:.2g} at step 1, when trainer and replicas should both be the base model"
        return Finding("suspected", f"{reason}. {check}")
    probed = _probed(run)
    if len(gaps) < 30:
        passed = "the policy check found no fault. " if probed else ""
        return Finding("unknown", f"{passed}`{name}` starts low, but {len(gaps)} steps are too few to see it grow.")
    third = len(gaps) // 3
    # The lowest values come just after a sync, where staleness adds least.
    early, late = gaps.iloc[third // 3 : third].quantile(0.1), gaps.iloc[-third:].quantile(0.1)
    reason = f"the 10th percentile of `{name}` is {early:.2g} early in the run and {late:.2g} in its last third"
    growing = late > GROWTH * early
    if growing and late > CLEARLY_APART[name]:
        if probed and len(gaps) < 40:  # healthy runs do this while they learn fastest
            return Finding("unknown", f"{reason}. The policy check found no fault, so more steps must tell.")
        return Finding("suspected", f"{reason}. {check}")
    if growing and not probed:
        return Finding("unknown", f"{reason}. It is small but growing, as in any young run, so more steps must tell.")
    slow = run.metrics.filter(like="shift/replica_").max(axis=1).median() < SLOW_SHIFT
    if slow and not probed and run.metrics.index.max() < SLOW_STEPS:
        return Finding("unknown", f"the policy moves so slowly that a stuck replica may hide for {SLOW_STEPS} steps.")
    return Finding("no", f"{reason}.")


def binned(rewards: pd.Series, steps: int = BIN_STEPS) -> pd.Series:
    """The mean of each whole stretch of `steps` steps, indexed by its last step."""
    means = rewards.groupby(-(-rewards.index // steps) * steps).mean()
    return means[means.index <= rewards.index.max()] if len(rewards) else means


def _other_task(run: Run) -> list[str]:
    return [key for key, value in PUBLISHED_TASK.items() if run.recipe.get(key, value) not in (value, [value])]


def reproduces(run: Run, curve: Sequence[float] = PUBLISHED_CURVE, *, published_task: bool = False) -> Finding:
    """Whether every 50 steps' mean reward is within TOLERANCE of the published run's.

    The curve applies if the run's recipe names the published task, or if the caller says so or brings a curve.
    """
    if (other := _other_task(run)) and not published_task:
        return Finding("unknown", f"this run has another {' and '.join(other)}, so the curve does not apply.")
    if not run.recipe and not published_task and curve is PUBLISHED_CURVE:
        say_so = "If it is the published one, pass `--published-task`, or `published_task=True` in Python."
        return Finding("unknown", f"a bare log does not say what its task was. {say_so}")
    published = pd.Series(curve, index=range(BIN_STEPS, BIN_STEPS * len(curve) + 1, BIN_STEPS))
    off = (binned(run.series("reward")) - published).dropna()
    if off.empty:
        return Finding("unknown", f"it takes the reward of at least {BIN_STEPS} steps.")
    worst = off.abs().idxmax()
    reason = f"at worst it is off by {off[worst]:+.3f}, in the {BIN_STEPS} steps to {worst} ({TOLERANCE} is allowed)"
    if abs(off[worst]) <= TOLERANCE and len(off) < len(published):
        return Finding("so far", f"{reason}, with {len(off)} of the {len(published)} stretches there. {OTHER_GRADER}")
    return Finding("no" if abs(off[worst]) > TOLERANCE else "yes", f"{reason}. {OTHER_GRADER}")
