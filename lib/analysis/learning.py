"""Two questions about a run's curves: did the rollouts come from the right policy, and is it the published curve?"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import pandas as pd

from .runs import Run

# Run 1 of huggingface.co/blog/asyncgrpo-lora-hfjobs: the mean reward of each 50 steps.
PUBLISHED_CURVE = (0.151, 0.208, 0.290, 0.350, 0.375, 0.404, 0.402, 0.427, 0.425, 0.445)
BIN_STEPS = 50
# An independent reproduction is within 0.012 of it throughout, and the published run 5 ends 0.022 below run 1.
TOLERANCE = 0.03
PUBLISHED_TASK = {"model": "Qwen/Qwen2.5-Math-1.5B", "dataset": "sail/Sanity-Test-R1D-1.5B", "reward": "boxed"}

# Rules of thumb, set on the toy task's healthy and sabotaged runs. Less than this may be rounding in 16 bits.
CLEARLY_APART = {"kl": 0.003, "logp_difference": 0.03}
GROWTH = 4


class Finding(NamedTuple):
    verdict: Literal["yes", "no", "suspected", "so far", "unknown"]
    reason: str


def policy_mismatch(run: Run) -> Finding:
    """Staleness keeps trainer and replicas a steady distance apart. A replica stuck on the base model falls behind."""
    if len(run.events) and len(barred := run.events[run.events.event == "barred"]):
        replicas = ", ".join(str(int(index)) for index in sorted(barred.replica.unique()))
        reason = (
            f"the policy check found replica {replicas} serving the base model, for {barred.name.nunique()} versions"
        )
        return Finding("yes", f"{reason}. It was kept from their rollouts. Restart it.")
    name = next((name for name in CLEARLY_APART if len(run.series(name))), None)
    if name is None:
        return Finding("unknown", "the records hold no `kl`, and `ratio` is near 1 whichever policy sampled.")
    gaps, check = run.series(name), "Check each replica's model, adapter and --logprobs-mode."
    if gaps.index[0] == 1 and gaps.iloc[0] > CLEARLY_APART[name]:
        reason = f"`{name}` is {gaps.iloc[0]:.2g} at step 1, when trainer and replicas should both be the base model"
        return Finding("suspected", f"{reason}. {check}")
    if len(gaps) < 30:
        return Finding("unknown", f"`{name}` starts low, but {len(gaps)} steps are too few to see whether it grows.")
    third = len(gaps) // 3
    # The lowest values come just after a sync, where staleness adds least.
    early, late = gaps.iloc[third // 3 : third].quantile(0.1), gaps.iloc[-third:].quantile(0.1)
    reason = f"the 10th percentile of `{name}` is {early:.2g} early in the run and {late:.2g} in its last third"
    if late > CLEARLY_APART[name] and late > GROWTH * early:
        return Finding("suspected", f"{reason}. {check}")
    return Finding("no", f"{reason}.")


def binned(rewards: pd.Series, steps: int = BIN_STEPS) -> pd.Series:
    """The mean of each whole stretch of `steps` steps, indexed by its last step."""
    means = rewards.groupby(-(-rewards.index // steps) * steps).mean()
    return means[means.index <= rewards.index.max()] if len(rewards) else means


def reproduces(run: Run, curve: Sequence[float] = PUBLISHED_CURVE, *, published_task: bool = False) -> Finding:
    """Whether every 50 steps' mean reward is within TOLERANCE of the published run's."""
    if other := [
        f"{key}={run.recipe[key]}" for key, value in PUBLISHED_TASK.items() if run.recipe.get(key, value) != value
    ]:
        return Finding("unknown", f"this is another task ({', '.join(other)}), so the published curve does not apply.")
    published = pd.Series(curve, index=range(BIN_STEPS, BIN_STEPS * len(curve) + 1, BIN_STEPS))
    off = (binned(run.series("reward")) - published).dropna()
    if off.empty:
        return Finding("unknown", f"it takes the reward of at least {BIN_STEPS} steps.")
    worst = off.abs().idxmax()
    reason = f"at worst it is off by {off[worst]:+.3f}, in the {BIN_STEPS} steps to {worst} ({TOLERANCE} is allowed)"
    if abs(off[worst]) > TOLERANCE:
        return Finding("no", f"{reason}.")
    if len(off) < len(published):
        return Finding("so far", f"{reason}. Only {len(off)} of the {len(published)} stretches are there.")
    return Finding("yes", f"{reason}.")
