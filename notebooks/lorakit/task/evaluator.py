"""A run's evaluations: scores snapshots of the adapter one after another, and keeps the records and the best."""

import logging
import multiprocessing
import pickle
import queue
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import ending
from ..recipe import Recipe
from . import remote, scores
from .card import model_card
from .chat import Chat
from .replies import as_text

log = logging.getLogger(__name__)

PROBLEMS_RECORDED = 8
BACKLOG = 3
_LAST_MOMENTS_S = 3.0


class Evaluator:
    """Never blocks training, and never ends it: a failed evaluation is a warning.

        evaluator = Evaluator(recipe, out, server)
        evaluator.resume()            # after `RunFolder.rewind`
        evaluator.submit(snapshot)    # a folder that `snapshot_folder` named
        evaluator.wait()

    A snapshot stays on disk until it is scored, and for as long as a resume could make it the best again.
    """

    def __init__(self, recipe: Recipe, out: Path, server: str, chat: Chat | None = None) -> None:
        self._recipe, self._out, self._server = recipe, out, server
        self._chat = pickle.dumps(chat) if chat else None
        self._waiting: queue.Queue[Path] = queue.Queue()
        self._process: ProcessPoolExecutor | None = None
        self._rows: list[dict[str, Any]] = []
        self._best_step: int | None = None
        threading.Thread(target=self._work, name="evaluator", daemon=True).start()

    def resume(self) -> None:
        """Take up the evaluations that an earlier attempt never finished."""
        self._rows = runfolder.read_rows(self._out / runfolder.EVAL)
        self._write([])
        scored = {row["step"] for row in self._rows}
        best = _best_step(self._rows)
        if best is not None and best not in map(_step_of, self._snapshots()):  # a finished run goes on
            snapshot = snapshot_folder(self._out, best, 0)
            if (self._out / runfolder.BEST).exists():
                for name in runfolder.ADAPTER_FILES:
                    runfolder.copy(self._out / runfolder.BEST / name, snapshot / name)
                runfolder.seal(snapshot)
        self._keep_the_best()
        for folder in self._snapshots():
            if _step_of(folder) not in scored:
                self._waiting.put(folder)

    def submit(self, snapshot: Path) -> None:
        runfolder.seal(snapshot)
        self._waiting.put(snapshot)
        if self._waiting.qsize() == BACKLOG:
            log.warning("Evaluations fall behind, and the run will wait for them at its end. Raise eval_every.")

    def wait(self) -> None:
        self._waiting.join()

    def _work(self) -> None:
        while True:
            snapshot = self._waiting.get()
            try:
                self._evaluate(snapshot)
            except Exception as error:
                log.warning("The evaluation of step %d failed: %s", _step_of(snapshot), error)
            self._waiting.task_done()

    def _evaluate(self, snapshot: Path) -> None:
        step, started = _step_of(snapshot), time.time()
        groups = self._tries(snapshot)
        row = {"step": step, **scores.summarise(groups), "temperature": self._recipe.held_out.temperature}
        row |= {"seconds": round(time.time() - started, 3), "time": round(time.time(), 3)}
        self._rows = sorted([*self._rows, row], key=lambda row: row["step"])

        problems = runfolder.each_row(self._out / runfolder.EVAL_PROBLEMS)
        examples = []
        for number, (group, problem) in enumerate(zip(groups[:PROBLEMS_RECORDED], problems, strict=False)):
            about = {"step": step, "problem": number, "prompt": as_text(problem["prompt"])}
            about |= {"answer": problem["answer"]} if "answer" in problem else {}
            examples += [about | one._asdict() for one in group]
        self._write(examples)
        self._keep_the_best()
        log.info("held out at step %d: %s", step, scores.describe(row))

    def _tries(self, snapshot: Path) -> list[list[scores.Try]]:
        """In another process, where the reward can neither slow the trainer's thread nor crash it."""
        for _ in range(2):  # the first process may have died for no fault of this evaluation's
            self._process = self._process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            children = self._process._processes
            try:
                work = self._process.submit(remote.try_on_replicas, self._out, self._server, snapshot, self._chat)
                return work.result()
            except BrokenProcessPool:
                self._process.shutdown()
                self._process = None
            time.sleep(_LAST_MOMENTS_S)
            if not threading.main_thread().is_alive():  # a trainer that fails ends its children
                raise SystemExit
        (child,) = children.values()
        raise RuntimeError(f"its process, which runs the rewards, {ending(child.exitcode or 0)} at the second try.")

    def _write(self, new_examples: list[dict[str, Any]]) -> None:
        """Whole files, by rename: on Jobs they are on the mount. eval.jsonl goes last, and says what counts."""
        steps = {row["step"] for row in self._rows} - {example["step"] for example in new_examples}
        earlier = [row for row in runfolder.each_row(self._out / runfolder.EVAL_ROLLOUTS) if row["step"] in steps]
        runfolder.write_text(self._out / runfolder.EVAL_ROLLOUTS, runfolder.as_lines(earlier + new_examples))
        runfolder.write_text(self._out / runfolder.EVAL, runfolder.as_lines(self._rows))

    def _keep_the_best(self) -> None:
        snapshots = {_step_of(folder): folder for folder in self._snapshots()}
        best = _best_step(self._rows)
        run = runfolder.RunFolder(self._out)
        if best is None:
            run.drop_best()
        elif best != self._best_step and best in snapshots:
            run.keep_best(snapshots[best], model_card(run, best))
        self._best_step = best

        checkpoint = runfolder.step_of(runfolder.last_checkpoint(self._out))
        safe = sum(row["step"] <= checkpoint for row in self._rows)
        could_be_best = {_best_step(self._rows[:count]) for count in range(safe, len(self._rows) + 1)}
        for step in {row["step"] for row in self._rows} & snapshots.keys() - could_be_best:
            shutil.rmtree(snapshots[step], ignore_errors=True)

    def _snapshots(self) -> list[Path]:
        return sorted((self._out / runfolder.SNAPSHOTS).glob("step-*"), key=_step_of)


def snapshot_folder(out: Path, step: int, attempt: int) -> Path:
    """No attempt uses another's path, since a mount may go on showing a path's old files."""
    return out / runfolder.SNAPSHOTS / f"step-{step}-attempt-{attempt}"


def _step_of(snapshot: Path) -> int:
    return int(snapshot.name.split("-")[1])


def _best_step(rows: list[dict[str, Any]]) -> int | None:
    """Of equals, the latest."""
    return max(((row["reward"], row["step"]) for row in rows), default=(0, None))[1]
