"""What a run costs, and the timeout that keeps it under its cap."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import InputError
from ...recipe import Recipe

# US dollars an hour, from huggingface.co/docs/hub/jobs-pricing in August 2026. A launch asks for today's.
PRICES = {
    "cpu-basic": 0.01,
    "l4x1": 0.80,
    "l4x4": 3.80,
    "l40sx1": 1.80,
    "l40sx4": 8.30,
    "a10g-small": 1.00,
    "a10g-large": 1.50,
    "a10g-largex2": 3.00,
    "a10g-largex4": 5.00,
    "a100-large": 2.50,
    "a100x4": 10.00,
    "a100x8": 20.00,
    "rtx-pro-6000": 2.75,
    "rtx-pro-6000x2": 5.50,
    "h200": 5.00,
    "h200x2": 10.00,
    "h200x4": 20.00,
    "h200x8": 40.00,
}
EXPOSED_PORT = 0.01
WATCHDOG_FLAVOR = "cpu-basic"
START_UP_S = 600  # an allowance for pulling images, installing and loading the model
WATCHDOG_EXTRA_S = 600
BILLING_STEP_S = 60


@dataclass(frozen=True)
class Cost:
    per_hour_usd: float
    expected_minutes: int
    expected_usd: float
    worst_usd: float
    cap_usd: float
    timeout_s: int
    watchdog_timeout_s: int


def estimate(recipe: Recipe, prices: Mapping[str, float] = PRICES) -> Cost:
    for flavor in (recipe.trainer_flavor, recipe.replica_flavor):
        if flavor not in prices or flavor.startswith(("cpu", "t4")):  # a T4 has neither bfloat16 nor FlashAttention-3
            usable = ", ".join(name for name in prices if not name.startswith(("cpu", "t4")))
            raise InputError(
                f"The flavor {flavor!r} cannot run this recipe, or has no known price. Choose from {usable}."
            )
    if recipe.ranks != (gpus := _gpus(recipe.trainer_flavor)):
        raise InputError(f"trainer_flavor={recipe.trainer_flavor} has {gpus} GPUs, so set ranks={gpus}.")
    spread = any(re.match(r"--(tensor|pipeline).parallel|-[tp]p\b", flag) for flag in recipe.vllm_args)
    if (gpus := _gpus(recipe.replica_flavor)) > 1 and not spread:
        raise InputError(
            f"replica_flavor={recipe.replica_flavor} has {gpus} GPUs, and vLLM would use one. Choose a flavor with "
            f"one and more replicas, or set vllm_args=--tensor-parallel-size={gpus}."
        )

    watchdog = prices[WATCHDOG_FLAVOR]
    per_hour = (
        prices[recipe.trainer_flavor] + recipe.replicas * (prices[recipe.replica_flavor] + EXPOSED_PORT) + watchdog
    )
    # The watchdog outlasts the others. Each Job may also be billed a minute past its timeout.
    watchdog_extra_s = recipe.scheduling_timeout_s + WATCHDOG_EXTRA_S
    fixed = watchdog * watchdog_extra_s / 3600
    timeout_s = (int((recipe.max_cost_usd - fixed) / per_hour * 3600 / BILLING_STEP_S) - 1) * BILLING_STEP_S
    if timeout_s <= START_UP_S:
        least = per_hour * (START_UP_S + 2 * BILLING_STEP_S) / 3600 + fixed
        raise InputError(
            f"max_cost_usd={recipe.max_cost_usd:g} would be spent on starting up. It takes over ${least:.2f}."
        )
    expected_s = START_UP_S + recipe.steps * recipe.expected_step_s
    return Cost(
        per_hour_usd=round(per_hour, 2),
        expected_minutes=round(expected_s / 60),
        expected_usd=round(per_hour * expected_s / 3600, 2),
        worst_usd=round(per_hour * (timeout_s + BILLING_STEP_S) / 3600 + fixed, 2),
        cap_usd=recipe.max_cost_usd,
        timeout_s=timeout_s,
        watchdog_timeout_s=timeout_s + watchdog_extra_s,
    )


def _gpus(flavor: str) -> int:
    count = flavor.rpartition("x")[2]
    return int(count) if count.isdigit() else 1
