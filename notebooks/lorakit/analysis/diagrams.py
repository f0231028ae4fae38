"""The picture of the system, with which each notebook opens. Places are on axes 10 wide and about 4 high."""

from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from .style import BLUE, GREEN, GREY, ORANGE, RED

INK = "#444444"


class Stop(NamedTuple):
    """A notebook, and the parts of the system that it is about. With none, no part is faded."""

    title: str
    parts: tuple[str, ...] = ()


COURSE = (
    Stop("quickstart"),
    Stop("rank 1", ("trainer",)),
    Stop("bucket", ("bucket",)),
    Stop("sync", ("proxy", "replica", "bucket")),
    Stop("launch", ("trainer", "replica")),
    Stop("routing", ("proxy", "replica")),
    Stop("curves", ("trainer", "replica")),
    Stop("speed"),
    Stop("your own"),
    Stop("evaluation", ("trainer", "replica")),
    Stop("fresh"),
    Stop("tools", ("trainer", "replica")),
    Stop("real model"),
    Stop("ship"),
)
FIRST_BEYOND = 9  # the first notebook that goes beyond the published system


def roadmap(notebook: int) -> Figure:
    """The parts that a notebook is about, over its place in the course."""
    figure, axes = plt.subplots(figsize=(9, 3.6))
    _draw_parts(axes, COURSE[notebook].parts)
    _draw_traffic(axes)
    _draw_course(axes, notebook)
    axes.set(xlim=(0, 10), ylim=(-1.2, 4.1))
    axes.axis("off")
    return figure


def _draw_parts(axes: Axes, focus: tuple[str, ...]) -> None:
    def box(part: str, x: float, y: float, colour: str, text: str) -> None:
        strength = 1.0 if not focus or part in focus else 0.3
        patch = FancyBboxPatch((x - 0.95, y - 0.35), 1.9, 0.7, "round,pad=0.1", linewidth=1.8)
        patch.set(facecolor=(colour, 0.18 * strength), edgecolor=(colour, strength))
        axes.add_patch(patch)
        axes.text(x, y, text, ha="center", va="center", alpha=max(strength, 0.55))

    box("trainer", 1.2, 3.0, BLUE, "Trainer\nlearns the adapter")
    box("proxy", 5.1, 3.0, ORANGE, "Proxy\nroutes, broadcasts")
    box("replica", 8.8, 3.55, GREEN, "Replica 0\ngenerates")
    box("replica", 8.8, 2.45, GREEN, "Replica 1\ngenerates")
    box("bucket", 5.1, 0.9, GREY, "Bucket\na shared folder")


def _draw_traffic(axes: Axes) -> None:
    def arrow(start: tuple[float, float], end: tuple[float, float], line: str = "-") -> None:
        axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "linestyle": line, "color": INK})

    def label(x: float, y: float, text: str) -> None:
        axes.text(x, y, text, ha="center", va="center", fontsize=9)

    arrow((2.3, 3.15), (4.0, 3.15))
    label(3.15, 3.5, "prompts,\n“load v7”")
    arrow((4.0, 2.85), (2.3, 2.85))
    label(3.15, 2.58, "rollouts")
    arrow((6.2, 3.15), (7.7, 3.55))
    arrow((6.2, 2.85), (7.7, 2.45))
    arrow((1.2, 2.5), (4.0, 0.9), "--")
    label(1.75, 1.3, "writes adapter v7")
    arrow((6.2, 0.9), (8.8, 1.95), "--")
    label(8.3, 1.0, "each reads adapter v7")


def _draw_course(axes: Axes, notebook: int) -> None:
    places = [0.4 + 9.1 * number / (len(COURSE) - 1) for number in range(len(COURSE))]
    stretches = {
        "The published system": places[:FIRST_BEYOND],
        "Beyond the published system": places[FIRST_BEYOND:],
    }
    for title, stops in stretches.items():
        middle = (stops[0] + stops[-1]) / 2
        axes.plot(stops, [-0.4] * len(stops), "o-", color=GREY, markerfacecolor="white", linewidth=1)
        axes.text(middle, -0.1, title, ha="center", fontsize=9, style="italic", color=INK)

    axes.plot(places[notebook], -0.4, "o", color=RED, markersize=11)
    for number, (x, stop) in enumerate(zip(places, COURSE, strict=True)):
        weight = "bold" if number == notebook else "normal"
        axes.text(x, -0.63, f"{number:02}\n{stop.title}", ha="center", va="top", fontsize=8.5, weight=weight)
