"""Reads a training log, whatever wrote it, into a table with a row for each step and TRL 1.14.2's metric names."""

import csv
import io
import json
from itertools import islice
from pathlib import Path

import pandas as pd

from .. import runfolder
from ..errors import InputError
from ..task.tables import find_header, read_text

STATE = "trainer_state.json"
# A row with none of these is no training step. The closing summary is such a row.
STEP_METRICS = {"reward", "loss", "kl", "ratio", "perf/step_s", "perf/fwd_bwd_s", "logp_difference"}
FROM_TRL_1_20 = {
    "sampling/importance_sampling_ratio/mean": "ratio",
    # TRL 1.20 has no `kl`. This is another quantity, so it keeps a name of its own.
    "sampling/sampling_logp_difference/mean": "logp_difference",
    "reward_group_std": "reward_std",
    "rollout/concurrency": "rollout/inflight",
    "rollout/queue_size": "sample/rollout_queue_size",
    "rollout/generated_tokens_per_s": "rollout/generated_tok_s",
    "rollout/vllm_retry_count": "rollout/vllm_retry_total",
    "sample/dropped_stale_count": "sample/dropped_stale_total",
    "batch/dropped_oversize_count": "batch/dropped_oversize_total",
    "perf/fwd_bwd_mfu": "perf/mfu_fwd_bwd",
    "perf/wall_clock_mfu": "perf/mfu_wall_clock",
    "perf/fwd_bwd_forwarded_tokens_per_s": "perf/forwarded_tok_s_fwd_bwd",
    "perf/wall_clock_forwarded_tokens_per_s": "perf/forwarded_tok_s_wall_clock",
    "perf/wall_clock_trained_tokens_per_s": "perf/trained_tok_s_wall_clock",
}
_DECIMAL_COMMA = r"^(-?\d+),(\d+([eE][-+]?\d+)?)$"


def log_in(folder: Path) -> Path | None:
    """The folder's own log, or else that of its last checkpoint."""
    states = list(folder.glob(f"checkpoint-*/{STATE}"))
    states.sort(key=lambda state: (len(state.parent.name), state), reverse=True)
    candidates = [folder / runfolder.METRICS, folder / STATE, *states]
    return next(filter(Path.exists, candidates), None)


def read_records(path: Path) -> pd.DataFrame:
    """A JSON Lines file, without the half lines that a full disk leaves. A missing file is empty."""
    rows = runfolder.each_row(path, skip_broken=True)
    pieces = []
    while piece := list(islice(rows, 20_000)):  # rows take ten times the room of a table
        pieces.append(pd.DataFrame(piece))
    return pd.concat(pieces, ignore_index=True) if pieces else pd.DataFrame()


def read_metrics(path: Path, name: str | None = None) -> pd.DataFrame:
    """`name` chooses among the runs in a CSV file."""
    as_written = _read(path, name).rename(columns=FROM_TRL_1_20)
    table = as_written.apply(pd.to_numeric, errors="coerce")
    known = sorted(STEP_METRICS & set(table))
    for column in known:
        unread = as_written[column][table[column].isna()].dropna()
        if len(unread):
            raise InputError(f"{path}: {column} holds {unread.iloc[0]!r}, which is not a number.")
    if "step" not in table or table[known].dropna(how="all").empty:
        raise InputError(f"{path} holds no steps with TRL's metrics. Its columns are {list(table)[:12]}.")

    table = table.dropna(subset=known, how="all").dropna(subset="step")
    table = table.drop_duplicates("step", keep="last")  # a resume trains some steps again
    steps = table.pop("step").astype(int)
    return table.set_index(steps).sort_index().dropna(axis=1, how="all")


def _read(path: Path, name: str | None) -> pd.DataFrame:
    suffix = path.suffix.lower()
    try:
        if suffix == ".json":
            return pd.DataFrame(json.loads(read_text(path))["log_history"])
        if suffix == ".jsonl":
            return read_records(path)
        if suffix in (".csv", ".tsv"):
            return _trackio_export(path, name)
    except (json.JSONDecodeError, pd.errors.ParserError, csv.Error, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a training log: {type(error).__name__}: {error}") from None
    raise InputError(f"{path} is not a run folder, a {STATE}, a {runfolder.METRICS} or a CSV export.")


def _trackio_export(path: Path, name: str | None) -> pd.DataFrame:
    lines = io.StringIO(read_text(path)).readlines()
    header = find_header(path, lines, ["step", "train/global_step"])
    from_the_header = io.StringIO("".join(lines[header.line - 1 :]))
    table = pd.read_csv(from_the_header, sep=header.separator, dtype=str)
    if not isinstance(table.index, pd.RangeIndex):  # pandas has taken each row's first cell for a label
        raise csv.Error("the rows have more cells than the header")

    table = table.rename(columns=lambda column: column.strip().lower().removeprefix("train/"))
    table = _one_run(table.dropna(how="all"), path, name)
    if header.separator != ",":  # then the spreadsheet's decimal mark may be the comma
        table = table.replace(_DECIMAL_COMMA, r"\1.\2", regex=True)
    if "global_step" in table:  # Trackio's own `step` counts its calls, from 0
        table = table.assign(step=table["global_step"]).drop(columns="global_step")
    if "timestamp" in table:
        moments = pd.to_datetime(table["timestamp"], utc=True, format="ISO8601", errors="coerce")
        table = table.assign(time=(moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds())
    return table


def _one_run(table: pd.DataFrame, path: Path, name: str | None) -> pd.DataFrame:
    runs = list(table["run"].dropna().unique()) if "run" in table else []
    if name in runs:
        return table[table["run"] == name]
    if not runs or (len(runs) == 1 and not name):
        return table
    absent = f", but not {name}" if name else ""
    raise InputError(f"{path} holds the runs {', '.join(runs)}{absent}. Choose one, with --run or `name`.")
