"""The trainer's program: one attempt at a prepared run folder, from its last checkpoint to the final adapter."""

import argparse
import logging
import multiprocessing
import os
import shutil
import threading
from pathlib import Path

from .. import notes, runfolder, stalls
from ..errors import RunError
from ..imports import uncollected
from ..recipe import Recipe
from ..task.card import seal_adapter
from ..task.evaluator import SNAPSHOTS, Evaluator
from ..task.replies import load_tokenizer
from .worker_process import WorkerProcess

_log = logging.getLogger(notes.PACKAGE)


def train(out: Path, records: Path, server: str, resume: Path | None) -> None:
    others = multiprocessing.active_children()
    try:
        _attempt(out, records, server, resume)
    finally:  # Python would wait for them at exit
        for child in set(multiprocessing.active_children()).difference(others):
            child.kill()


def _attempt(out: Path, records: Path, server: str, resume: Path | None) -> None:
    run = runfolder.read_run(out)
    recipe, done = Recipe(**run["recipe"]), runfolder.step_of(resume)
    first_rank = os.environ.get("RANK", "0") == "0"
    steps_left = done < recipe.steps  # with none, transformers would train one more
    worker = WorkerProcess(recipe.queue_size) if first_rank and steps_left else None
    with uncollected():  # only now, so that the worker's imports run beside these
        from . import compat, recording, samples
        from .config import server_timeout
        from .parsing import chat_of
        from .trainer import Snapshots, build_trainer

    if first_rank:
        recording.rewind_metrics(records / runfolder.METRICS, resume)
        samples.rewind_rollouts(records / runfolder.ROLLOUTS, done)
    chat = chat_of(recipe, *load_tokenizer(recipe.model_in(out)))
    trainer = build_trainer(out, records, server, resume, worker, chat) if steps_left else None

    evaluator = Evaluator(recipe, out, server, chat) if recipe.eval_dataset and first_rank else None
    if evaluator:
        compat.Client(server, server_timeout(recipe)).wait_for_server_ready()
        evaluator.resume(done if resume else None)
    if trainer and recipe.eval_dataset:
        trainer.add_callback(Snapshots(trainer, evaluator, recipe.eval_every, len(run["attempts"])))
    if trainer:
        trainer.train(resume_from_checkpoint=resume and str(resume))

    if evaluator:
        _wait_for(evaluator)  # before the seal: a sealed run is never started again
    if first_rank:
        seal_adapter(out / f"checkpoint-{recipe.steps}", out / runfolder.FINAL, recipe.steps)
        if "final_step" in run:  # it has gone on from an earlier end
            runfolder.write_json(out / runfolder.RUN, run | {"final_step": recipe.steps})
        shutil.rmtree(out / SNAPSHOTS, ignore_errors=True)


def _wait_for(evaluator: Evaluator, every_s: float = 60) -> None:
    """The notes tell the launcher that this is no hang. An evaluation has timeouts of its own."""
    waiting = threading.Thread(target=evaluator.wait, daemon=True)
    waiting.start()
    waiting.join(every_s)
    while waiting.is_alive():
        _log.info("%s.", stalls.EVALUATING)
        waiting.join(every_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a run folder that the launcher has prepared")
    parser.add_argument("--records", type=Path, required=True, help="where to write metrics.jsonl and rollouts.jsonl")
    parser.add_argument("--resume", type=Path, help="a complete checkpoint")
    parser.add_argument("--server", required=True, help="the proxy's URL")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("trl").setLevel(logging.INFO)
    notes.write_to_log()
    stalls.offer_stack(rank := os.environ.get("RANK", "0"))
    try:
        train(**vars(parser.parse_args()))
    except RunError as error:
        _log.error("%s", error)
        raise SystemExit(1) from None
    except Exception as error:  # the other ranks then fail too, and their tracebacks may bury this one
        _log.critical("Rank %s raised %s: %s", rank, type(error).__name__, error)
        raise
