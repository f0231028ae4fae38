"""`lorasync report`: the verdicts on one run or several, their figures and their page, as files."""

import html
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd

from ..errors import InputError
from ..runfolder.names import SET_ASIDE
from . import destination, plots, style
from .comparison import comparisons
from .page import SAMPLE_KB, page
from .runs import Run, load_run, runs_in
from .sweep import Sweep
from .verdict import Verdict, one_line
from .verdicts import verdicts


class Report(NamedTuple):
    """The verdicts as text, and the folder with the files. As a notebook cell's value, it shows the page."""

    text: str
    folder: Path

    def _repr_html_(self) -> str:
        document = (self.folder / destination.PAGE).read_text(encoding="utf-8")
        border = "border: 1px solid #8884; border-radius: 8px"
        # An untrusted notebook, or a preview such as GitHub's, drops the frame and the style, and so shows the rest.
        return f"""<style>iframe + .lorasync-text {{ display: none }}</style>
<iframe title="Report" sandbox="allow-scripts" style="width: 100%; height: 760px; {border}"
srcdoc="{html.escape(document)}"></iframe>
<div class="lorasync-text">
<p><b>To see the curves and rollouts, run the notebook,
or choose Trust Notebook in JupyterLab's command palette.</b></p>
<pre style="white-space: pre-wrap; word-break: normal">{html.escape(self.text)}</pre>
</div>"""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text)


def write_report(
    source: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    name: str | None = None,
    *,
    published_task: bool = False,
    sample_kb: float = SAMPLE_KB,
) -> Report:
    """Write report.html, .txt and .md for one run or several, and the first one's learning.png and speed.png.

    A folder of runs stands for them all. By default the files go into report/ in a lone folder, and otherwise into a
    folder of their own beside the first source. `name` chooses among the runs in a CSV file. `published_task` says
    that the runs are on that task. `sample_kb` is about how much recorded text the page holds.
    """
    sources = [source] if isinstance(source, str | Path) else source
    paths = list(dict.fromkeys(Path(each).expanduser() for each in sources))
    runs, notes = _load(paths, name)
    folder = Path(out or destination.default_folder(paths)).expanduser().absolute()

    sweep = Sweep(runs)
    each = [verdicts(run, published_task=published_task) for run in runs]
    summaries = list(map(summary, runs, each))
    overall = []
    if len(runs) > 1:
        overall = [*_bad_news(runs, each), *comparisons(sweep)]
        notes.insert(0, sweep.caption())
    table = sweep.table().map(one_line).rename(columns=one_line) if len(runs) > 1 else None

    text = _as_text(summaries, table, notes, overall)
    files = _figures(runs[0])
    files["report.txt"] = f"{text}\n".encode()
    files["report.md"] = _as_markdown(summaries, table, notes, overall).encode()
    files[destination.PAGE] = page(sweep, each, overall, notes, text, sample_kb).encode()
    if destination.write_files(folder, files):
        text += f"\n\nThe report that was there is now in {SET_ASIDE}/, in case you had edited it."
    return Report(text, folder)


def summary(run: Run, found: Sequence[Verdict]) -> str:
    return "\n\n".join([f"{one_line(run.name)}: {run.last_step} steps", *map(str, found)])


def _bad_news(runs: list[Run], each: list[list[Verdict]]) -> list[Verdict]:
    """Beside the table, where a high score would otherwise be all that is read."""
    reasons = []
    for run, found in zip(runs, each, strict=True):
        if bad := [f"{verdict.question} ({verdict.answer})." for verdict in found if verdict.tone == "bad"]:
            reasons.append(f"In {run.name}: {' '.join(bad)}")
    return [Verdict("Bad news", f"in {len(reasons)} of the {len(runs)} runs", reasons, "bad")] if reasons else []


def _as_text(summaries: list[str], table: pd.DataFrame | None, notes: list[str], overall: list[Verdict]) -> str:
    """What concerns all the runs comes last, where a terminal stops scrolling."""
    parts = summaries if table is None else [*summaries, table.to_string(index=False)]
    return "\n\n".join(["\n\n\n".join(parts), *notes, *map(str, overall)])


def _as_markdown(summaries: list[str], table: pd.DataFrame | None, notes: list[str], overall: list[Verdict]) -> str:
    parts = [_escaped(str(verdict)) for verdict in overall]
    if table is not None:
        rows = [list(table), ["---"] * len(table.columns), *table.to_numpy()]
        parts.append("\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in rows))
    parts += map(_escaped, notes)
    parts += [f"## {_escaped(text)}" for text in summaries]
    return "\n\n".join(parts).replace("\n  Next: ", "\n  - Next: ") + "\n"


def _escaped(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"[\\`*<>\[\]|&$~#]|\b_+|_+\b", lambda found: "\\" + "\\".join(found[0]), text)


def _figures(run: Run) -> dict[str, bytes]:
    with mpl.rc_context():
        style.use_style()
        return {"learning.png": style.as_png(plots.learning(run)), "speed.png": style.as_png(plots.speed(run))}


def _load(sources: list[Path], name: str | None) -> tuple[list[Run], list[str]]:
    """The runs, and a note on each folder that gave none: a sweep may hold a run that failed or has just begun."""
    runs: dict[Path, Run] = {}  # a run that is named twice counts once
    refusals, notes = [], []
    for source in sources:
        for path in runs_in(source) or [source]:
            own_name = name if path == source else str(path.relative_to(source))
            try:
                runs.setdefault(path.resolve(), load_run(path, own_name))
            except InputError as error:
                if not path.is_dir():
                    raise
                refusals.append(one_line(str(error)))
                without_folders = str(error).replace(str(path), own_name or path.resolve().name)
                notes.append(f"Left out: {one_line(without_folders)}")
    if not runs:
        raise InputError("\n".join(refusals) or "Name at least one run.")
    return _named_apart(runs), notes


def _named_apart(runs: dict[Path, Run]) -> list[Run]:
    """Two metrics.jsonl files, for one, share a name."""
    uses = Counter(run.name for run in runs.values())
    named = []
    for number, (path, run) in enumerate(runs.items(), 1):
        is_shared = uses[run.name] > 1
        named.append(replace(run, name=f"{number}. {path.parent.name}/{path.name}") if is_shared else run)
    return named
