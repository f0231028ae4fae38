"""Stops a run whose adapter is no longer finite, and warns of one that has nothing to learn from."""

import logging
from statistics import mean
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from ..errors import RunError

log = logging.getLogger(__name__)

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
    """GRPO learns from the differences within a group. Warns when several steps in a row have had none."""

    def __init__(self) -> None:
        self._flat: list[dict[str, Any]] = []

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        row = state.log_history[-1]
        if "batch/equal_reward_frac" not in row:
            return
        self._flat = [*self._flat, row] if row["batch/equal_reward_frac"] == 1 else []
        if len(self._flat) == min(FLAT_STEPS, state.max_steps):
            log.warning(
                "For %d steps every group has had equal rewards, so nothing is being learned. %s",
                len(self._flat),
                _likely_cause(self._flat, args.max_completion_length),
            )


def _likely_cause(rows: list[dict[str, Any]], max_tokens: int) -> str:
    rewards = [row["reward"] for row in rows if row.get("reward") is not None]
    cut_off = [row["completions/clipped_ratio"] for row in rows if row.get("completions/clipped_ratio") is not None]
    if not rewards:
        return "The reward returns None for every reply."
    if cut_off and mean(cut_off) > 0.5:
        return f"{mean(cut_off):.0%} of the replies are cut off at max_tokens={max_tokens}: raise it."
    causes = "The problems may all be too hard or too easy, or the reward may not read the replies as you meant"
    return f"The mean reward is {mean(rewards):.3g}. {causes}: see rollouts.jsonl."
