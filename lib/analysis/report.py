"""`lorasync report`: a run's figures and diagnosis, as files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl

from . import plots, style
from .diagnosis import diagnose
from .learning import policy_mismatch, reproduces
from .runs import Run, load_run


class Report(NamedTuple):
    text: str
    folder: Path


def summary(run: Run, *, published_task: bool = False) -> str:
    rewards, mismatch = run.series("reward"), policy_mismatch(run)
    published = reproduces(run, published_task=published_task)
    lines = [f"{run.name}: {run.metrics.index.max()} steps"]
    if len(rewards):
        tenth = max(1, len(rewards) // 10)
        lines.append(
            f"Reward: {rewards.head(tenth).mean():.3f} in the first tenth, {rewards.tail(tenth).mean():.3f} in the last"
        )
    lines += ["", str(diagnose(run)), "", f"Policy mismatch: {mismatch.verdict}; {mismatch.reason}"]
    return "\n".join([*lines, f"Reproduces the published curve: {published.verdict}; {published.reason}"])


def write_report(
    source: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    name: str | None = None,
    *,
    published_task: bool = False,
) -> Report:
    """Write report.txt, learning.png and speed.png: by default into report/ in a folder, or beside a file."""
    sources = [source] if isinstance(source, str | Path) else list(source)
    runs = [load_run(each, name) for each in sources]
    first, run = Path(sources[0]).expanduser(), runs[0]
    folder = Path(out or (first / "report" if first.is_dir() else first.with_name(f"{first.stem}-report")))
    with mpl.rc_context():
        style.use_style()
        style.save(plots.learning(run), folder, "learning")
        style.save(plots.speed(run), folder, "speed")
    text = "\n\n".join(summary(run, published_task=published_task) for run in runs)
    (folder / "report.txt").write_text(text + "\n", encoding="utf-8")
    return Report(text, folder)
