"""The report's figures, and those that more than one notebook draws."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from .runs import Run
from .style import BLUE, GREEN, GREY, ORANGE, RED

_ROADMAP = tomllib.loads(Path(__file__).with_name("roadmap.toml").read_text(encoding="utf-8"))


def reward_curve(
    axes: Axes, rewards: Sequence[float] | pd.Series, window: int = 8, colour: str = BLUE, label: str | None = None
) -> None:
    """Each step's reward faintly, under its mean over the last `window` steps."""
    series = rewards if isinstance(rewards, pd.Series) else pd.Series(rewards, range(1, len(rewards) + 1), float)
    axes.plot(series, color=colour, alpha=0.25, linewidth=1)
    axes.plot(series.rolling(window, min_periods=1).mean(), color=colour, linewidth=2.2, label=label)
    axes.set(xlabel="optimiser step", ylabel=f"reward (bold: mean of {window} steps)")
    if series.between(0, 1).all():
        axes.set_ylim(0, 1.02)


def held_out_curve(
    axes: Axes,
    evaluations: pd.DataFrame | Sequence[Mapping[str, Any]],
    colour: str = RED,
    label: str | None = "held out, ± 1 standard error",
) -> None:
    """The rows of eval.jsonl as points with error bars, on the axes of a reward curve."""
    scores = pd.DataFrame(evaluations).reindex(columns=["step", "reward", "reward_se"]).astype(float)
    if scores.empty:
        return
    errors = scores.reward_se.fillna(0)
    axes.errorbar(scores.step, scores.reward, errors, fmt="o", color=colour, markersize=4, capsize=3, label=label)
    if not scores.reward.between(*axes.get_ylim()).all():
        axes.autoscale(axis="y")


def learning(run: Run) -> Figure:
    figure = Figure(figsize=(9, 5.2))
    reward, *panels = figure.subplots(2, 2, sharex=True).flat
    reward_curve(reward, run.series("reward"), window=max(4, len(run.metrics) // 25), label="training")
    if len(run.evaluations):
        held_out_curve(reward, run.evaluations)
        reward.legend()
    reward.set(title="Reward", xlabel="")
    _lines(panels[0], run, "Trainer against replicas, nats a token", {"kl": "kl", "logp_difference": "|difference|"})
    _lines(panels[1], run, "Reply length, tokens", {"completions/mean_length": "mean"})
    _lines(panels[2], run, "Staleness, versions", {"sample/staleness_mean": "mean", "sample/staleness_max": "largest"})
    for axes in panels[1:]:
        axes.set_xlabel("optimiser step")
    return figure


def speed(run: Run) -> Figure:
    figure = Figure(figsize=(9, 3.4))
    left, right = figure.subplots(1, 2, sharex=True)
    time_budget(left, run)
    counts = {"rollout/inflight": "in flight", "sample/rollout_queue_size": "queued for training"}
    _lines(right, run, "Rollouts", counts)
    right.set_xlabel("optimiser step")
    return figure


def time_budget(axes: Axes, run: Run) -> None:
    """What the trainer spent each step on. The first step is left out: it holds the start-up."""
    steps, below = run.metrics.iloc[1:], 0.0
    parts = {"fwd_bwd_s": ("training", BLUE), "rollout_wait_s": ("waiting", ORANGE), "weight_sync_s": ("sync", RED)}
    for name, (label, colour) in parts.items():
        if f"perf/{name}" in steps:
            top = below + steps[f"perf/{name}"].fillna(0)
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


def architecture(*focus: str) -> Figure:
    """The system. Name parts (trainer, proxy, replica, bucket) to fade the others."""
    figure, axes = plt.subplots(figsize=(7.5, 2.7))
    for part in _ROADMAP["boxes"]:
        (x, y), colour = part["at"], {"trainer": BLUE, "proxy": ORANGE, "replica": GREEN}.get(part["name"], GREY)
        strength = 1.0 if not focus or part["name"] in focus else 0.3
        box = FancyBboxPatch((x - 0.95, y - 0.35), 1.9, 0.7, "round,pad=0.1", linewidth=1.8)
        box.set(facecolor=(colour, 0.18 * strength), edgecolor=(colour, strength))
        axes.add_patch(box)
        axes.text(x, y, part["text"], ha="center", va="center", alpha=max(strength, 0.55))
    for arrow in _ROADMAP["arrows"]:
        look = {"arrowstyle": "-|>", "linestyle": arrow["line"], "color": "#444444"}
        axes.annotate("", arrow["to"], arrow["from"], arrowprops=look)
    for label in _ROADMAP["labels"]:
        axes.text(**label, ha="center", va="center", fontsize=9)
    axes.set(xlim=(0, 10), ylim=(0.35, 4.1))
    axes.axis("off")
    return figure


def roadmap(notebook: int) -> Figure:
    """The parts that a notebook is about, over its place in the course."""
    course = _ROADMAP["notebooks"]
    figure = architecture(*course[notebook]["parts"])
    figure.set_size_inches(9, 3.6)
    (axes,) = figure.axes
    places = [0.4 + 9.1 * number / (len(course) - 1) for number in range(len(course))]
    for title, (first, last) in _ROADMAP["stretches"].items():
        stops = places[first : last + 1]
        axes.plot(stops, [-0.4] * len(stops), "o-", color=GREY, markerfacecolor="white", linewidth=1)
        axes.text((stops[0] + stops[-1]) / 2, -0.1, title, ha="center", fontsize=9, style="italic", color="#444444")
    axes.plot(places[notebook], -0.4, "o", color=RED, markersize=11)
    for number, (x, stop) in enumerate(zip(places, course, strict=True)):
        weight = "bold" if number == notebook else "normal"
        axes.text(x, -0.63, f"{number:02}\n{stop['title']}", ha="center", va="top", fontsize=8.5, weight=weight)
    axes.set_ylim(-1.2, 4.1)
    return figure
