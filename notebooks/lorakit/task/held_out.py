"""A run's held-out scores: evaluates snapshots of the adapter one after another, and keeps the records and the best."""

import asyncio
import copy
import logging
import queue
import shutil
import threading
import time
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import RunError
from ..recipe import Recipe
from . import remote, scores
from .card import model_card
from .chat import Chat
from .replies import as_text
from .task import Task

log = logging.getLogger(__name__)

PROBLEMS_RECORDED = 8
BACKLOG = 3
RETRY_AFTER_S = 3.0

Row = dict[str, Any]


class Evaluator:
    """Works on a thread of its own, and never blocks training. An evaluation that fails is tried once more.

        evaluator = Evaluator(recipe, out, server, chat)
        evaluator.resume()            # after `RunFolder.rewind`
        evaluator.submit(snapshot)    # a folder that `snapshot_folder` named
        evaluator.wait()
        evaluator.require(last_step)  # a run without that score is not finished

    A snapshot stays on disk until it is scored, and for as long as a resume could make it the best
    again.
    """

    def __init__(self, recipe: Recipe, out: Path, server: str, chat: Chat) -> None:
        self._recipe, self._out, self._server = recipe.held_out, out, server
        self._chat = copy.deepcopy(chat)  # threads cannot share a tokenizer
        self._problems = runfolder.read_rows(out / runfolder.EVAL_PROBLEMS)
        self._task: Task | None = None
        self._waiting: queue.Queue[Path] = queue.Queue()
        self._rows: list[Row] = []
        self._failures: dict[int, Exception] = {}
        self._best_step: int | None = None
        threading.Thread(target=self._work, name="evaluator", daemon=True).start()

    def resume(self) -> None:
        """Take up the evaluations that an earlier attempt never finished."""
        recorded = runfolder.read_rows(self._out / runfolder.EVAL)
        self._rows = scores.with_outages_marked(recorded)
        self._write([])
        scored = {row["step"] for row in self._rows}
        # A row with no mark was free to choose `best-adapter`, however little it had scored.
        kept = best_step([{"reliable": True} | row for row in recorded])
        if kept is not None:  # a finished run goes on, and its snapshots are gone
            self._snapshot_if_missing(kept, self._out / runfolder.BEST)
        last = self._recipe.steps
        if last not in scored:  # `steps` was lowered to a checkpoint's
            self._snapshot_if_missing(last, self._out / f"checkpoint-{last}")
        self._keep_the_best()
        for step, folder in self._snapshots().items():
            if step not in scored:
                self._waiting.put(folder)

    def submit(self, snapshot: Path) -> None:
        runfolder.seal(snapshot)
        self._waiting.put(snapshot)
        if self._waiting.qsize() == BACKLOG:
            log.warning("Evaluations fall behind, and the run will wait for them at its end. Raise eval_every.")

    def wait(self) -> None:
        self._waiting.join()

    def require(self, step: int) -> None:
        """After `wait`. Raises RunError if this step's evaluation failed."""
        if step not in self._failures:
            return
        if self._best_step == 0:  # it leads only because the trained adapter has no score
            runfolder.RunFolder(self._out).drop_best()
        raise RunError(
            f"Training is done, but the last evaluation failed twice: {self._failures[step]}\n"
            f"checkpoint-{step} is safe. The same command finishes the evaluation, and trains no step again."
        )

    def _work(self) -> None:
        while True:
            snapshot = self._waiting.get()
            step = _step_of(snapshot)
            try:
                self._record(step, *self._evaluate_patiently(snapshot))
            except Exception as error:
                self._failures[step] = error
                log.warning("The evaluation of step %d failed, and has no score: %s", step, error)
            self._waiting.task_done()

    def _evaluate_patiently(self, snapshot: Path) -> tuple[Row, list[list[scores.Try]]]:
        try:
            return self._evaluate(snapshot)
        except Exception as error:
            log.warning("The evaluation of step %d is tried again, after this: %s", _step_of(snapshot), error)
        time.sleep(RETRY_AFTER_S)
        return self._evaluate(snapshot)

    def _evaluate(self, snapshot: Path) -> tuple[Row, list[list[scores.Try]]]:
        started = time.time()
        groups = self._tries(snapshot)
        row = scores.evaluation_row(groups, self._recipe.temperature)
        return row | {"seconds": round(time.time() - started, 3), "time": round(time.time(), 3)}, groups

    def _tries(self, snapshot: Path) -> list[list[scores.Try]]:
        task = self._task = self._task or Task(self._recipe, self._chat)
        work = remote.try_on_replicas(
            task, self._recipe, self._problems, self._server, snapshot, self._at_once(snapshot)
        )
        try:
            return asyncio.run(work)
        except Exception:
            # The user's code may have crashed or hung, so the next try starts it anew.
            task.close()
            self._task = None
            raise

    def _at_once(self, snapshot: Path) -> int:
        """While training goes on, it keeps most of the replicas. The last evaluation has them to itself."""
        in_flight = self._recipe.in_flight
        is_last = _step_of(snapshot) == self._recipe.steps
        return in_flight if is_last else max(1, in_flight // 2)

    def _record(self, step: int, figures: Row, groups: list[list[scores.Try]]) -> None:
        rows = sorted([*self._rows, {"step": step, **figures}], key=lambda row: row["step"])
        self._rows = scores.with_outages_marked(rows)
        examples = []
        for number, group in enumerate(groups[:PROBLEMS_RECORDED]):
            problem = self._problems[number]
            about = {"step": step, "problem": number, "prompt": as_text(problem["prompt"])}
            if "answer" in problem:
                about["answer"] = problem["answer"]
            examples += [about | one._asdict() for one in group]
        self._write(examples)
        self._keep_the_best()
        row = next(row for row in self._rows if row["step"] == step)
        log.info("held out at step %d: %s", step, scores.describe(row))

    def _write(self, new_examples: list[Row]) -> None:
        """Whole files, by rename: on Jobs they are on the mount. eval.jsonl goes last, and says what counts."""
        steps = {row["step"] for row in self._rows} - {example["step"] for example in new_examples}
        file = self._out / runfolder.EVAL_ROLLOUTS
        earlier = [row for row in runfolder.each_row(file) if row["step"] in steps]
        runfolder.write_text(file, runfolder.as_lines(earlier + new_examples))
        runfolder.write_text(self._out / runfolder.EVAL, runfolder.as_lines(self._rows))

    def _keep_the_best(self) -> None:
        snapshots = self._snapshots()
        best = best_step(self._rows)
        run = runfolder.RunFolder(self._out)
        if best is None:
            run.drop_best()
        elif best != self._best_step:
            if best in snapshots:
                run.keep_best(snapshots[best], best, model_card(run, best))
            else:  # the one that beat it has proved unreliable, too late
                run.drop_best()
        self._best_step = best

        # A resume forgets the rows after the last checkpoint, so any of these may be the best
        # again.
        checkpoint = runfolder.step_of(run.last_checkpoint)
        safe = sum(row["step"] <= checkpoint for row in self._rows)
        could_be_best = {_leader(self._rows[:count]) for count in range(safe, len(self._rows) + 1)}
        for row in self._rows:
            if row["step"] in snapshots and row["step"] not in could_be_best:
                shutil.rmtree(snapshots[row["step"]], ignore_errors=True)

    def _snapshots(self) -> dict[int, Path]:
        """By step, in order."""
        folders = (self._out / runfolder.SNAPSHOTS).glob("step-*")
        return {_step_of(folder): folder for folder in sorted(folders, key=_step_of)}

    def _snapshot_if_missing(self, step: int, adapter: Path) -> None:
        is_whole = all((adapter / name).exists() for name in runfolder.ADAPTER_FILES)
        if step in self._snapshots() or not is_whole:
            return
        snapshot = snapshot_folder(self._out, step, 0)
        for name in runfolder.ADAPTER_FILES:
            runfolder.copy(adapter / name, snapshot / name)
        runfolder.seal(snapshot)


def snapshot_folder(out: Path, step: int, attempt: int) -> Path:
    """No attempt uses another's path, since a mount may go on showing a path's old files."""
    return out / runfolder.SNAPSHOTS / f"step-{step}-attempt-{attempt}"


def best_step(rows: list[Row]) -> int | None:
    """The step of `best-adapter`.

    The untrained adapter cannot win just because the latest has no reliable score.
    """
    leader = _leader(rows)
    return None if leader == 0 and not scores.is_reliable(rows[-1]) else leader


def _leader(rows: list[Row]) -> int | None:
    """Of equals, the latest."""
    ranked = sorted((row["reward"], row["step"]) for row in rows if scores.is_reliable(row))
    return ranked[-1][1] if ranked else None


def _step_of(snapshot: Path) -> int:
    return int(snapshot.name.split("-")[1])
