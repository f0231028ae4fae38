"""`lorasync report`: the verdicts on a run, its figures and its page, as files."""

import html
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl

from .. import runfolder
from ..errors import InputError
from . import plots, style
from ._sweep import compare
from .page import SAMPLE_KB, _page
from .runs import Run, _runs_in, load_run
from .verdicts import _printable, verdicts


class Report(NamedTuple):
    """The verdicts as text, and the folder with the files. As a notebook cell's value, it shows the page."""

    text: str
    folder: Path

    def _repr_html_(self) -> str:
        document = (self.folder / "report.html").read_text(encoding="utf-8")
        # An untrusted notebook, or a preview such as GitHub's, drops the frame and the style, and so shows the rest.
        frame = Path(__file__).with_name("frame.html").read_text(encoding="utf-8")
        return frame.format(page=html.escape(document), text=html.escape(self.text))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text)


def summary(run: Run, *, published_task: bool = False) -> str:
    found = verdicts(run, published_task=published_task)
    return "\n\n".join([f"{_printable(run.name)}: {run.metrics.index.max()} steps", *map(str, found)])


def write_report(
    source: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    name: str | None = None,
    *,
    published_task: bool = False,
    sample_kb: float = SAMPLE_KB,
) -> Report:
    """Write report.html, .txt and .md for one run or several, and the first one's learning.png and speed.png.

    A folder of runs stands for them all. By default the files go into report/ in the first folder, or beside the first
    file. `published_task` says that the runs are on that task. `sample_kb` is about how much text the page holds.
    """
    paths = [Path(each).expanduser() for each in ([source] if isinstance(source, str | Path) else source)]
    runs, notes = _load(paths, name)
    first = paths[0]
    default = first / "report" if first.is_dir() else first.with_name(f"{first.stem}-report")
    folder = Path(out or default).expanduser().absolute()

    with mpl.rc_context():
        style.use_style()
        style.save(plots.learning(runs[0]), folder, "learning")
        style.save(plots.speed(runs[0]), folder, "speed")
    texts = [summary(run, published_task=published_task) for run in runs]
    markdown = [f"## {_escaped(text)}".replace("\n  Next: ", "\n  - Next: ") for text in texts]
    if len(runs) > 1:
        cells = list(compare(runs).values())
        header = list(map(_printable, cells[0]))
        rows = [list(map(_printable, row.values())) for row in cells]
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        texts.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *rows]))
        lines = [f"| {' | '.join(map(_escaped, row))} |" for row in [header, ["---"] * len(header), *rows]]
        markdown.insert(0, "\n".join(lines))  # first in a file, and last in a terminal, where the scrolling stops
        notes.insert(0, "Scores are the final ones. Each is a mean ± the standard deviation over the row's runs.")
    text = "\n\n".join(["\n\n\n".join(texts), *notes])
    found = [verdicts(run, published_task=published_task) for run in runs]
    runfolder.write_text(folder / "report.txt", text + "\n")
    runfolder.write_text(folder / "report.md", "\n\n".join([*markdown, *map(_escaped, notes)]) + "\n")
    runfolder.write_text(folder / "report.html", _page(runs, found, sample_kb, text, notes))
    return Report(text, folder)


def _escaped(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"[\\`*<>\[\]|&$~#]|\b_+|_+\b", lambda found: "\\" + "\\".join(found[0]), text)


def _load(sources: list[Path], name: str | None) -> tuple[list[Run], list[str]]:
    """The runs, and a note on each folder that gave none: a sweep may hold a run that failed or has just begun."""
    paths = [(path, source) for source in sources for path in _runs_in(source) or [source]]
    runs, refusals = [], []
    for path, source in paths:
        try:
            runs.append((load_run(path, name if path == source else str(path.relative_to(source))), path.resolve()))
        except InputError as error:
            if not path.is_dir():
                raise
            refusals.append(_printable(str(error)))
    if not runs:
        raise InputError("\n".join(refusals) or "Name at least one run.")
    uses = Counter(run.name for run, _ in runs)  # two metrics.jsonl files, for one, share a name
    named_apart = [
        replace(run, name=f"{number}. {path.parent.name}/{path.name}") if uses[run.name] > 1 else run
        for number, (run, path) in enumerate(runs, 1)
    ]
    return named_apart, [f"Left out: {refusal}" for refusal in refusals]
