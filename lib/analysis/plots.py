"""The figures that more than one notebook draws."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from .style import BLUE, GREEN, GREY, ORANGE


def reward_curve(
    axes: Axes, rewards: Sequence[float], window: int = 8, colour: str = BLUE, label: str | None = None
) -> None:
    """Each step's reward faintly, under its mean over the last `window` steps."""
    series = pd.Series(rewards, index=range(1, len(rewards) + 1), dtype=float)
    axes.plot(series, color=colour, alpha=0.25, linewidth=1)
    axes.plot(series.rolling(window, min_periods=1).mean(), color=colour, linewidth=2.2, label=label)
    axes.set(xlabel="optimiser step", ylabel=f"reward (bold: mean of {window} steps)", ylim=(0, 1.02))


_PARTS = {
    "trainer": (1.2, 3.0, "Trainer\nlearns the adapter", BLUE),
    "proxy": (5.1, 3.0, "Proxy\nroutes, broadcasts", ORANGE),
    "replica 0": (8.8, 3.55, "Replica 0\ngenerates", GREEN),
    "replica 1": (8.8, 2.45, "Replica 1\ngenerates", GREEN),
    "bucket": (5.1, 0.9, "Bucket\na shared folder", GREY),
}
_ARROWS = [
    ((2.3, 3.15), (4.0, 3.15), "-", (3.15, 3.5, "prompts,\n“load v7”")),
    ((4.0, 2.85), (2.3, 2.85), "-", (3.15, 2.58, "rollouts")),
    ((6.2, 3.15), (7.7, 3.55), "-", None),
    ((6.2, 2.85), (7.7, 2.45), "-", None),
    ((1.2, 2.5), (4.0, 0.9), "--", (1.75, 1.3, "writes adapter v7")),
    ((6.2, 0.9), (8.8, 1.95), "--", (8.3, 1.0, "each reads adapter v7")),
]


def architecture(*focus: str) -> Figure:
    """The system. Name parts (trainer, proxy, replica, bucket) to fade the others."""
    figure, axes = plt.subplots(figsize=(7.5, 2.7))
    for name, (x, y, text, colour) in _PARTS.items():
        strength = 1.0 if not focus or name.split()[0] in focus else 0.3
        box = FancyBboxPatch((x - 0.95, y - 0.35), 1.9, 0.7, "round,pad=0.1", linewidth=1.8)
        box.set(facecolor=(colour, 0.18 * strength), edgecolor=(colour, strength))
        axes.add_patch(box)
        axes.text(x, y, text, ha="center", va="center", alpha=max(strength, 0.55))
    for start, end, line, label in _ARROWS:
        axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "linestyle": line, "color": "#444444"})
        if label:
            axes.text(*label, ha="center", va="center", fontsize=9)
    axes.set(xlim=(0, 10), ylim=(0.35, 4.1))
    axes.axis("off")
    return figure
