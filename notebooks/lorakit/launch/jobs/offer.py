"""What a user is told before they pay."""

from typing import Any

from ...keys import Recipe
from .cost import Cost, slowest_rollout_s
from .hardware import unchecked
from .hub import Hub
from .specs import Launch

_SAFETY = 2  # a rollout may take twice its modelled time


def cautions(hub: Hub, recipe: Recipe) -> list[str]:
    """What to know of the hardware before paying for it."""
    lines = [f"Not checked: {what}." for what in unchecked(recipe)]
    minutes = recipe.scheduling_timeout_s / 60
    for flavor in dict.fromkeys([recipe.trainer_flavor, recipe.replica_flavor]):
        if (state := hub.availability().get(flavor)) in ("low", "not_available"):
            risk = f"A Job may wait {minutes:.3g} minutes for it and be cancelled, while those that started are billed"
            lines.append(f"Warning: the Hub lists {flavor} as {state}. {risk}.")
    return lines


def not_rehearsed(receipt: dict[str, Any] | None, recipe: Recipe) -> list[str]:
    """One `doctor` serves every recipe with the same code and pins, but another may need longer requests."""
    if not receipt:
        return ["Warning: no `doctor` has passed for this code and these pins. It finds most failures for cents."]
    if receipt["held_s"] >= _SAFETY * (needed_s := slowest_rollout_s(recipe)):
        return []
    seen = "was seen to hold a request for" if receipt["held_status"] == 200 else "cut a request after"
    return [
        f"Warning: the gateway {seen} {receipt['held_s']:.0f} s, and this recipe's slowest rollout takes about "
        f"{needed_s:.0f} (modelled). One that is cut is drawn again, which favours short replies."
    ]


def offer(launch: Launch, cost: Cost, resuming: bool) -> str:
    recipe = launch.recipe
    return (
        f"{'Resume' if resuming else 'Start'} {launch.run} as {launch.namespace}: a trainer on {recipe.trainer_flavor} "
        f"and {recipe.replicas} replicas on {recipe.replica_flavor}, at ${cost.per_hour_usd:.2f} an hour.\n"
        f"A whole run is expected to take {cost.expected_minutes} minutes and cost ${cost.expected_usd:.2f} "
        "(modelled). "
        f"This launch is cut off after {cost.timeout_s // 60} minutes, so it costs at most ${cost.worst_usd:.2f}."
    )
