"""A run's curves, for the report and the notebooks."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .averages import LENGTH, weights
from .diagrams import roadmap
from .held_out import score_of
from .runs import Run
from .style import BLUE, GREY, ORANGE, RED

__all__ = ["held_out_curve", "learning", "reward_curve", "roadmap", "speed", "time_budget"]


def reward_curve(
    axes: Axes,
    rewards: Sequence[float] | pd.Series,
    window: int = 8,
    colour: str = BLUE,
    label: str | None = None,
    rollouts: pd.Series | None = None,
) -> None:
    """Each step's reward faintly, under its mean over the last `window` steps.

    `rollouts` has the size of each step, by which it counts in that mean.
    """
    if not isinstance(rewards, pd.Series):
        rewards = pd.Series(rewards, range(1, len(rewards) + 1), float)
    sizes = pd.Series(1.0 if rollouts is None else rollouts, rewards.index).where(rewards.notna())
    totals = (rewards * sizes).rolling(window, min_periods=1).sum()
    means = totals / sizes.rolling(window, min_periods=1).sum()

    axes.plot(rewards, color=colour, alpha=0.25, linewidth=1)
    axes.plot(means, color=colour, linewidth=2.2, label=label)
    axes.set(xlabel="optimiser step", ylabel=f"reward (bold: mean of {window} steps)")
    if rewards.between(0, 1).all():
        axes.set_ylim(0, 1.02)


def held_out_curve(
    axes: Axes,
    evaluations: pd.DataFrame | Sequence[Mapping[str, Any]],
    colour: str = RED,
    label: str | None = "held out, ± 1 standard error",
) -> None:
    """The rows of eval.jsonl as points with error bars, on the axes of a reward curve.

    A mostly unscored evaluation is a grey cross.
    """
    scores = map(score_of, pd.DataFrame(evaluations).to_dict("records"))
    table = pd.DataFrame([vars(score) for score in scores if score.reward is not None])
    if table.empty:
        return
    reliable, unreliable = table[table.reliable], table[~table.reliable]
    if len(reliable):
        if label and reliable.error.isna().all():
            label = label.removesuffix(", ± 1 standard error")
        errors = reliable.error.astype(float).fillna(0)
        look: dict[str, Any] = {"fmt": "o", "color": colour, "markersize": 4, "capsize": 3}
        axes.errorbar(reliable.step, reliable.reward, errors, label=label, **look)
    if len(unreliable):
        axes.plot(unreliable.step, unreliable.reward, "x", color=GREY, label="held out, mostly unscored")
    if not table.reward.between(*axes.get_ylim()).all():
        axes.autoscale(axis="y")


def learning(run: Run) -> Figure:
    """The reward, the trainer's distance from the replicas, the replies' length and their staleness."""
    figure = Figure(figsize=(9, 5.2))
    reward, distance, length, staleness = figure.subplots(2, 2, sharex=True).flat
    window = max(4, len(run.metrics) // 25)
    reward_curve(reward, run.series("reward"), window, label="training", rollouts=weights(run.metrics, "reward"))
    if len(run.evaluations):
        held_out_curve(reward, run.evaluations)
        reward.legend()
    reward.set(title="Reward", xlabel="")

    _lines(distance, run, "Trainer against replicas, nats a token", {"kl": "kl", "logp_difference": "|difference|"})
    _lines(length, run, "Reply length, tokens", {LENGTH: "mean"})
    _lines(staleness, run, "Staleness, versions", {"sample/staleness_mean": "mean", "sample/staleness_max": "largest"})
    for axes in (length, staleness):
        axes.set_xlabel("optimiser step")
    return figure


def speed(run: Run) -> Figure:
    """Where the trainer's time goes, and where the rollouts are."""
    figure = Figure(figsize=(9, 3.4))
    left, right = figure.subplots(1, 2, sharex=True)
    time_budget(left, run)
    counts = {"rollout/inflight": "in flight", "sample/rollout_queue_size": "queued for training"}
    _lines(right, run, "Rollouts", counts)
    right.set_xlabel("optimiser step")
    return figure


def time_budget(axes: Axes, run: Run) -> None:
    """What the trainer spent each step on. The first step is left out: it holds the start-up."""
    parts = [
        ("perf/fwd_bwd_s", "training", BLUE),
        ("perf/rollout_wait_s", "waiting", ORANGE),
        ("perf/weight_sync_s", "sync", RED),
    ]
    steps = run.metrics.iloc[1:]
    below = 0.0
    for name, label, colour in parts:
        if name in steps:
            top = below + steps[name].fillna(0)
            axes.fill_between(steps.index, below, top, step="mid", color=colour, linewidth=0, label=label)
            below = top
    axes.set(xlabel="optimiser step", title="The trainer's seconds")
    _finish(axes)


def _lines(axes: Axes, run: Run, title: str, labels: dict[str, str]) -> None:
    for (name, label), line in zip(labels.items(), ("-", "--"), strict=False):
        if len(series := run.series(name)):
            axes.plot(series, line, linewidth=1.3, label=label)
    axes.set_title(title)
    _finish(axes)


def _finish(axes: Axes) -> None:
    if axes.has_data():
        axes.set_ylim(0, axes.get_ylim()[1] * 1.2)  # room for the legend
        axes.legend(loc="upper left", ncols=3, columnspacing=1, handlelength=1.5)
    else:
        axes.text(0.5, 0.5, "not in the records", ha="center", color=GREY, transform=axes.transAxes)
