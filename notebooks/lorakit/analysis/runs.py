"""Finds runs, and reads their records into tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from .. import runfolder
from ..errors import InputError
from ..runfolder import RunFolder
from ..runfolder.older import REWARD_NAMES
from .averages import recounted
from .logs import STATE, log_in, read_metrics, read_records


@dataclass(frozen=True)
class Run:
    """A run's records. `metrics` has a row for each step. The rest is empty unless the run's folder holds it.

    run = load_run("runs/laptop")
    run.series("reward").plot()
    """

    name: str
    metrics: pd.DataFrame
    recipe: dict[str, Any] = field(default_factory=dict)
    events: pd.DataFrame = field(default_factory=pd.DataFrame)
    replicas: pd.DataFrame = field(default_factory=pd.DataFrame)
    routing: pd.DataFrame = field(default_factory=pd.DataFrame)
    evaluations: pd.DataFrame = field(default_factory=pd.DataFrame)
    folder: Path | None = None
    about: dict[str, Any] = field(default_factory=dict)  # all of run.json

    @cached_property
    def rollouts(self) -> pd.DataFrame:
        """The recorded training rollouts. They may be hundreds of megabytes, so they are read at first use."""
        return read_records(self.folder / runfolder.ROLLOUTS) if self.folder else pd.DataFrame()

    @cached_property
    def eval_rollouts(self) -> pd.DataFrame:
        """The recorded tries at held-out problems, read at first use."""
        return read_records(self.folder / runfolder.EVAL_ROLLOUTS) if self.folder else pd.DataFrame()

    @property
    def last_step(self) -> int:
        return int(self.metrics.index.max())

    def series(self, name: str) -> pd.Series:
        """A metric at the steps that logged it: empty if none did."""
        return self.metrics[name].dropna() if name in self.metrics else pd.Series(dtype=float)

    def rows(self, file: str) -> Iterator[dict[str, Any]]:
        """One of the folder's JSON Lines files, a row at a time."""
        return runfolder.each_row(self.folder / file, skip_broken=True) if self.folder else iter(())


def load_run(source: str | Path, name: str | None = None) -> Run:
    """Read a run folder, any TRL output folder, a trainer_state.json, a metrics.jsonl or a Trackio CSV export.

    A folder that holds just one run stands for it. `name` chooses among the runs in a CSV file.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return Run(name or path.stem, _with_todays_names(read_metrics(path, name)))
    if not path.is_dir():
        raise InputError(f"There is no file or folder {path}.")

    found = [folder for folder in runs_in(path) if log_in(folder)]
    if len(found) > 1:
        listed = "".join(f"\n  {folder}" for folder in found)
        raise InputError(f"{path} holds {len(found)} runs. Choose one:{listed}")
    log = log_in(found[0]) if found else None
    if not log:
        lacks = f"no {runfolder.METRICS} and no {STATE}"
        raise InputError(f"{path} holds {lacks}, so no run there has finished a step.")
    return _load_folder(found[0], log, name)


def runs_in(path: Path, levels: int = 3) -> list[Path]:
    """The run folders at `path` or up to `levels` below it, hidden folders aside."""
    if log_in(path) or RunFolder(path).exists:
        return [path]
    if not levels:
        return []
    folders = sorted(path.glob("[!.]*/"), key=_as_people_sort)
    return [run for folder in folders for run in runs_in(folder, levels - 1)]


def _as_people_sort(folder: Path) -> list[Any]:
    """So that rank4 comes before rank16."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", folder.name)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _load_folder(path: Path, log: Path, name: str | None) -> Run:
    about = RunFolder(path).about if RunFolder(path).exists else {}
    rollouts = runfolder.each_row(path / runfolder.ROLLOUTS, skip_broken=True)
    recipe = about.get("recipe", {})
    metrics = recounted(read_metrics(log), rollouts, all_kept=recipe.get("keep_rollouts") == "all")
    folder = path.resolve()
    return Run(
        name=name or folder.name,
        metrics=_with_todays_names(metrics),
        recipe=recipe,
        events=read_records(folder / "sync.jsonl"),
        replicas=read_records(folder / "replicas.jsonl"),
        routing=read_records(folder / "routing.jsonl"),
        evaluations=_with_todays_names(read_records(folder / runfolder.EVAL)),
        folder=folder,
        about=about,
    )


def _with_todays_names(table: pd.DataFrame) -> pd.DataFrame:
    for (old, new), prefix in product(REWARD_NAMES.items(), ("rewards/", "count/rewards/")):
        if prefix + old in table:
            earlier = table.pop(prefix + old)
            table[prefix + new] = earlier.fillna(table.get(prefix + new, earlier))
    return table
