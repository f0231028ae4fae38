"""Stops a run whose adapter is no longer finite, or that has nothing to learn from."""

import logging
from statistics import fmean
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from ..errors import RunError

log = logging.getLogger(__name__)

FLAT_GROUPS = 64
FLAT_STEPS = 8
_LEAST_LOSS_SCALE = 64  # in float16 it starts at 65,536, and halves at each step that overflows


class FiniteWeights(TrainerCallback):
    """Looks straight after the optimiser's step, which is before any sync, evaluation or checkpoint."""

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        weights = [weight.detach() for weight in parts["model"].parameters() if weight.requires_grad]
        own = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights]
        if not torch.stack([weight.sum() for weight in own]).isfinite().all():
            raise RunError(
                f"Step {state.global_step + 1} left the adapter with weights that are not finite. They were neither "
                "published nor saved. Lower learning_rate, and look for huge rewards in rollouts.jsonl."
            )
        if args.fp16 and parts["optimizer"].scaler.get_scale() < _LEAST_LOSS_SCALE:  # such steps are skipped
            raise RunError("This model keeps overflowing in float16. Train it in another --out, with trl.fp16=false.")


class NoSignal(TrainerCallback):
    """GRPO learns from the differences within a group. A step is flat if none of its groups has any.

    A run that has been flat from its start is stopped after `FLAT_GROUPS` groups, earlier attempts included. One that
    turns flat later may have mastered its task, so it gets a warning and keeps its result.
    """

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if "batch/equal_reward_frac" not in state.log_history[-1]:  # the closing summary, or not the first rank
            return
        flat, from_the_start = _last_flat_steps(state.log_history)
        if not flat:
            return
        groups = int(sum(row["batch/groups_per_step"] for row in flat))
        cause = _likely_cause(flat, args.max_completion_length)
        if from_the_start and groups >= FLAT_GROUPS:
            raise RunError(
                f"In each of the first {groups} groups all replies had the same reward, so this run cannot learn, "
                f"and it was stopped. {cause}"
            )
        if from_the_start and state.global_step == state.max_steps:
            message = "Nothing was learned: in each of the %d groups all replies had the same reward. %s"
            log.warning(message, groups, cause)
        elif len(flat) == FLAT_STEPS:
            message = "For %d steps every group has had equal rewards, so nothing is being learned. %s"
            log.warning(message, len(flat), cause)


def _last_flat_steps(history: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], bool]:
    """The rows of the flat steps at the end, and whether they are all the run's steps."""
    flat: list[dict[str, Any]] = []
    for row in reversed(history):
        if "loss" not in row or row.get("count/rollouts") == 0:
            continue
        if row.get("batch/equal_reward_frac") != 1:
            return flat, False
        flat.append(row)
    return flat, True


def _likely_cause(rows: list[dict[str, Any]], max_tokens: int) -> str:
    rewards = [row["reward"] for row in rows if row.get("reward") is not None]
    if not rewards:
        return "The reward returns None for every reply."
    cut_off = fmean(row.get("completions/clipped_ratio") or 0 for row in rows)
    if cut_off > 0.5:
        return f"{cut_off:.0%} of the replies are cut off at max_tokens={max_tokens}: raise it."
    causes = "The problems may all be too hard or too easy, or the reward may not read the replies as you meant"
    return f"The mean reward is {fmean(rewards):.3g}. {causes}: see rollouts.jsonl, or run `lorasync try`."
