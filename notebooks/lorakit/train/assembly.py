"""Joins the trainer of a run folder to its worker, its way of publishing adapters and its evaluator."""

from pathlib import Path
from typing import Any

from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import TrainerCallback

from lorasync.background import publish_in_background

from .. import events, runfolder
from ..task.chat import Chat
from ..task.held_out import Evaluator, snapshot_folder
from . import compat
from .trainer import Trainer
from .worker import Worker


def build_trainer(
    out: Path, records: Path, server: str, resume: Path | None, worker: Worker | None, chat: Chat
) -> Trainer:
    """Call it on every rank. The first one has the `worker`."""
    run = runfolder.RunFolder(out)
    recipe, attempt = run.recipe, len(run.about["attempts"])
    trainer = Trainer(recipe, chat.tokenizer, worker, out, records, server, resume)
    if recipe.init_adapter and not resume:
        set_peft_model_state_dict(trainer.model, load_file(out / runfolder.INIT / "adapter_model.safetensors"))

    # A replica, or its mount, may still hold the last attempt's later versions.
    prefix = f"trl-policy-a{attempt}" if attempt > 1 else "trl-policy"
    # With direct delivery only the proxy reads the adapters, so on Jobs they can stay off the mount.
    trainer.publish_as(prefix, records if recipe.transport == "direct" else out)
    if recipe.sync == "background":
        publish_in_background(trainer, finish=False)  # the replicas end with the run

    if worker:
        worker.settings |= {"recipe": recipe, "out": out, "chat": chat, **trainer.loop_settings()}
        events.tell("training", "Adapter-only vLLM sync enabled.")
    return trainer


class Snapshots(TrainerCallback):
    """Hands the adapter to the evaluator at step 0, every `every` steps and at the end. Add it on every rank."""

    def __init__(self, trainer: Trainer, evaluator: Evaluator | None, every: int, attempt: int) -> None:
        self._trainer, self._evaluator, self._every, self._attempt = trainer, evaluator, every, attempt

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self._take(Path(args.output_dir), 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        if step == state.max_steps or (self._every and step % self._every == 0):
            self._take(Path(args.output_dir), step)

    def _take(self, out: Path, step: int) -> None:
        folder = snapshot_folder(out, step, self._attempt)
        compat.save_adapter(self._trainer, str(folder))
        if self._evaluator:
            self._evaluator.submit(folder)
