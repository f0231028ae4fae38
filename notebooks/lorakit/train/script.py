"""The trainer's program: one attempt at a prepared run folder, from its last checkpoint to the final adapter."""

import argparse
import logging
import multiprocessing
import os
import threading
from pathlib import Path

from .. import events, runfolder, stacks
from ..errors import RunError
from ..imports import uncollected
from ..task.card import model_card
from ..task.held_out import Evaluator
from ..task.replies import load_tokenizer
from .worker import Worker

_log = logging.getLogger("lorakit")


def train(out: Path, records: Path, server: str, resume: Path | None) -> None:
    others = multiprocessing.active_children()
    try:
        _attempt(out, records, server, resume)
    finally:  # Python would wait for them at exit
        for child in set(multiprocessing.active_children()).difference(others):
            child.kill()


def _attempt(out: Path, records: Path, server: str, resume: Path | None) -> None:
    run = runfolder.RunFolder(out, records)
    recipe, done = run.recipe, runfolder.step_of(resume)
    first_rank = os.environ.get("RANK", "0") == "0"
    steps_left = done < recipe.steps  # with none, transformers would train one more
    worker = Worker(recipe.queue_size) if first_rank and steps_left else None
    with uncollected():  # only now, so that the worker's imports run beside these
        from . import compat
        from .assembly import Snapshots, build_trainer
        from .config import server_timeout
        from .parsing import chat_of

    if first_rank:
        run.rewind(done)
    chat = chat_of(recipe, *load_tokenizer(recipe.model_source, recipe.model_revision))
    trainer = build_trainer(out, records, server, resume, worker, chat) if steps_left else None

    evaluator = Evaluator(recipe, out, server, chat) if recipe.eval_dataset and first_rank else None
    if evaluator:
        compat.Client(server, server_timeout(recipe)).wait_for_server_ready()
        evaluator.resume()
    if trainer and recipe.eval_dataset:
        trainer.add_callback(Snapshots(trainer, evaluator, recipe.eval_every, len(run.about["attempts"])))
    if trainer:
        trainer.train(resume_from_checkpoint=resume and str(resume))

    if evaluator:
        _wait_for(evaluator)  # before the seal: a sealed run is never started again
        evaluator.require(recipe.steps)
    if first_rank:
        run.finish(model_card(run, recipe.steps))


def _wait_for(evaluator: Evaluator, every_s: float = 60) -> None:
    """The events tell the launcher that this is no hang. An evaluation has timeouts of its own."""
    waiting = threading.Thread(target=evaluator.wait, daemon=True)
    waiting.start()
    waiting.join(every_s)
    while waiting.is_alive():
        events.tell("evaluating", "Training is done, and an evaluation is still running.")
        waiting.join(every_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a run folder that the launcher has prepared")
    parser.add_argument("--records", type=Path, required=True, help="where to write metrics.jsonl and rollouts.jsonl")
    parser.add_argument("--resume", type=Path, help="a complete checkpoint")
    parser.add_argument("--server", required=True, help="the proxy's URL")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("trl").setLevel(logging.INFO)
    events.send_to_launcher()
    rank = os.environ.get("RANK", "0")
    stacks.offer_stack(rank)
    try:
        train(**vars(parser.parse_args()))
    except RunError as error:
        _log.error("%s", error)
        raise SystemExit(1) from None
    except Exception as error:  # the other ranks then fail too, and their tracebacks may bury this one
        _log.critical("Rank %s raised %s: %s", rank, type(error).__name__, error)
        raise
