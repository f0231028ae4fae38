"""Reads a run's records, whatever wrote them, into tables with TRL 1.14.2's metric names."""

import csv
import io
import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from .. import runfolder
from ..errors import InputError
from ..task.tables import find_header, read_text

FROM_TRL_1_20: dict[str, str] = tomllib.loads(Path(__file__).with_name("metric_names.toml").read_text())
STATE = "trainer_state.json"
KNOWN = {"reward", "loss", "kl", "ratio", "perf/step_s", "perf/fwd_bwd_s", "logp_difference"}


@dataclass(frozen=True)
class Run:
    """`metrics` has a row for each step. The rest is empty unless the run's folder holds it."""

    name: str
    metrics: pd.DataFrame
    recipe: dict[str, Any] = field(default_factory=dict)
    events: pd.DataFrame = field(default_factory=pd.DataFrame)
    replicas: pd.DataFrame = field(default_factory=pd.DataFrame)
    routing: pd.DataFrame = field(default_factory=pd.DataFrame)
    evaluations: pd.DataFrame = field(default_factory=pd.DataFrame)
    folder: Path | None = None

    @cached_property
    def rollouts(self) -> pd.DataFrame:
        """The recorded training rollouts. They may be hundreds of megabytes, so they are read at first use."""
        return _records(self.folder, runfolder.ROLLOUTS)

    @cached_property
    def eval_rollouts(self) -> pd.DataFrame:
        """The recorded tries at held-out problems, read at first use."""
        return _records(self.folder, runfolder.EVAL_ROLLOUTS)

    def series(self, name: str) -> pd.Series:
        """A metric at the steps that logged it: empty if none did."""
        return self.metrics[name].dropna() if name in self.metrics else pd.Series(dtype=float)


def load_run(source: str | Path, name: str | None = None) -> Run:
    """Read a run folder, any TRL output folder, a trainer_state.json, a metrics.jsonl or a Trackio CSV export.

    `name` chooses among the runs in a CSV file.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return Run(name or path.stem, _metrics(path, name))
    if not path.is_dir():
        raise InputError(f"There is no file or folder {path}.")
    if not (log := _log_in(path)):
        raise InputError(f"{path} holds no {runfolder.METRICS} and no {STATE}, so no run there has finished a step.")
    recipe = runfolder.read_run(path)["recipe"] if (path / runfolder.RUN).exists() else {}
    records = [_records(path, file) for file in ("sync.jsonl", "replicas.jsonl", "routing.jsonl", runfolder.EVAL)]
    events, replicas, routing, scores = records
    folder = path.resolve()
    return Run(name or folder.name, _metrics(log, None), recipe, events, replicas, routing, scores, folder)


def _log_in(folder: Path) -> Path | None:
    states = sorted(folder.glob(f"checkpoint-*/{STATE}"), key=lambda state: (len(state.parent.name), state))
    return next(filter(Path.exists, [folder / runfolder.METRICS, folder / STATE, *reversed(states)]), None)


def _runs_in(path: Path, levels: int = 3) -> list[Path]:
    """The run folders at `path` or up to `levels` below it, hidden folders aside."""
    if _log_in(path) or (path / runfolder.RUN).exists():
        return [path]
    return [run for folder in sorted(path.glob("[!.]*/")) for run in _runs_in(folder, levels - 1)] if levels else []


def _rows(folder: Path | None, file: str) -> Iterator[dict[str, Any]]:
    """Without the half lines that a full disk leaves."""
    return runfolder.each_row(folder / file, skip_broken=True) if folder else iter(())


def _records(folder: Path | None, file: str) -> pd.DataFrame:
    """In pieces, since rows take ten times the room of a table."""
    rows, pieces = _rows(folder, file), []
    while piece := list(islice(rows, 20_000)):
        pieces.append(pd.DataFrame(piece))
    return pd.concat(pieces, ignore_index=True) if pieces else pd.DataFrame()


def _metrics(path: Path, name: str | None) -> pd.DataFrame:
    suffix = path.suffix.lower()
    try:
        if suffix == ".json":
            table = pd.DataFrame(json.loads(read_text(path))["log_history"])
        elif suffix == ".jsonl":
            table = _records(path.parent, path.name)
        elif suffix in (".csv", ".tsv"):
            table = _trackio(path, name)
        else:
            raise InputError(f"{path} is not a run folder, a {STATE}, a {runfolder.METRICS} or a CSV export.")
    except (json.JSONDecodeError, pd.errors.ParserError, csv.Error, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a training log: {type(error).__name__}: {error}") from None
    raw = table.rename(columns=FROM_TRL_1_20)
    table, known = raw.apply(pd.to_numeric, errors="coerce"), sorted(KNOWN & set(raw))
    for column in known:
        if len(unread := raw[column][table[column].isna()].dropna()):
            raise InputError(f"{path}: {column} holds {unread.iloc[0]!r}, which is not a number.")
    if "step" not in table or table[known].dropna(how="all").empty:
        raise InputError(f"{path} holds no steps with TRL's metrics. Its columns are {list(table)[:12]}.")
    # Not the closing summary; and of a step that was trained again after a resume, only the last time.
    table = table.dropna(subset=known, how="all").dropna(subset="step").drop_duplicates("step", keep="last")
    return table.set_index(table.pop("step").astype(int)).sort_index().dropna(axis=1, how="all")


def _trackio(path: Path, name: str | None) -> pd.DataFrame:
    lines = io.StringIO(read_text(path)).readlines()
    header = find_header(path, lines, ["step", "train/global_step"])
    table = pd.read_csv(io.StringIO("".join(lines[header.line - 1 :])), sep=header.separator, dtype=str)
    if not isinstance(table.index, pd.RangeIndex):  # pandas has taken the first cell of each row for a label
        raise csv.Error("the rows have more cells than the header")
    table = table.rename(columns=lambda column: column.strip().lower().removeprefix("train/")).dropna(how="all")
    runs = list(table["run"].dropna().unique()) if "run" in table else []
    if runs and (name not in runs if name else len(runs) > 1):
        absent = f", but not {name}" if name else ""
        raise InputError(f"{path} holds the runs {', '.join(runs)}{absent}. Choose one, with --run or `name`.")
    table = table[table["run"] == name] if runs and name else table
    if header.separator != ",":  # where a spreadsheet's separator is not the comma, its decimal mark may be
        table = table.replace(r"^(-?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2", regex=True)
    if "global_step" in table:  # Trackio's own `step` counts its calls, from 0
        table = table.assign(step=table["global_step"]).drop(columns="global_step")
    if "timestamp" in table:
        moments = pd.to_datetime(table["timestamp"], utc=True, format="ISO8601", errors="coerce")
        table = table.assign(time=(moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds())
    return table
