"""`lorasync report`: the verdicts on a run, its figures and its page, as files."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl

from .. import runfolder
from ..errors import InputError
from . import plots, style
from .page import SAMPLE_KB, page
from .runs import Run, load_run
from .verdicts import Verdict, verdicts


class Report(NamedTuple):
    """The verdicts as text, and the folder with the files. As a notebook cell's value, it shows the page."""

    text: str
    folder: Path

    def _repr_html_(self) -> str:
        document = html.escape((self.folder / "report.html").read_text(encoding="utf-8"))
        look = "width: 100%; height: 760px; border: 1px solid #8884; border-radius: 8px"
        return f'<iframe title="Report" sandbox="allow-scripts" style="{look}" srcdoc="{document}"></iframe>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text)


def summary(run: Run, *, published_task: bool = False) -> str:
    return _text(run, verdicts(run, published_task=published_task))


def _text(run: Run, found: list[Verdict]) -> str:
    return "\n\n".join([f"{run.name}: {run.metrics.index.max()} steps", *map(str, found)])


def write_report(
    source: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    name: str | None = None,
    *,
    published_task: bool = False,
    sample_kb: float = SAMPLE_KB,
) -> Report:
    """Write report.html and report.txt for one run or several, and the first one's learning.png and speed.png.

    By default they go into report/ in the first folder, or beside the first file. `published_task` says that the runs
    are on the published task. `sample_kb` is about how much recorded text the page holds.
    """
    sources = [source] if isinstance(source, str | Path) else list(source)
    if not sources:
        raise InputError("Name at least one run.")
    paths = [Path(each).expanduser() for each in sources]
    runs = _named_apart([load_run(path, name) for path in paths], paths)
    first = paths[0]
    default = first / "report" if first.is_dir() else first.with_name(f"{first.stem}-report")
    folder = Path(out or default).expanduser().absolute()

    with mpl.rc_context():
        style.use_style()
        style.save(plots.learning(runs[0]), folder, "learning")
        style.save(plots.speed(runs[0]), folder, "speed")
    found = [verdicts(run, published_task=published_task) for run in runs]
    text = "\n\n\n".join(map(_text, runs, found))
    runfolder.write_text(folder / "report.txt", text + "\n")
    runfolder.write_text(folder / "report.html", page(runs, found, sample_kb))
    return Report(text, folder)


def _named_apart(runs: list[Run], paths: list[Path]) -> list[Run]:
    """Runs that share a name, as two metrics.jsonl files do, get their number and the end of their path."""
    uses = Counter(run.name for run in runs)
    return [
        replace(run, name=f"{number}. {path.resolve().parent.name}/{path.resolve().name}")
        if uses[run.name] > 1
        else run
        for number, (run, path) in enumerate(zip(runs, paths, strict=True), 1)
    ]
