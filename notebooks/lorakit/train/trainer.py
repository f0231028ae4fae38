"""A recipe as an ordinary AsyncGRPOTrainer, which knows of other machines only a folder and a URL."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl.experimental.async_grpo import AsyncGRPOTrainer, async_grpo_trainer

from lorasync.background import publish_in_background

from .. import events, runfolder
from ..devices import require_card
from ..errors import RunError
from ..recipe import Recipe
from ..task.chat import Chat
from ..task.evaluator import Evaluator, snapshot_folder
from ..task.layers import text_model_name
from ..task.user_reward import reward_of
from . import compat, recording
from .config import grpo_config
from .fast_step import skip_zero_advantages, speed_up
from .guards import FiniteWeights, NoSignal
from .pacing import Allowance
from .replica_kl import ReplicaKl
from .samples import TrainedSamples
from .shared_prompts import share_prompts
from .watched_worker import watched
from .worker_process import WorkerProcess

log = logging.getLogger(__name__)


def lora_config(recipe: Recipe, exclude: str | None = None) -> LoraConfig:
    targets = "all-linear" if recipe.target_modules == ["all-linear"] else recipe.target_modules
    layers: dict[str, Any] = {"target_modules": targets, "exclude_modules": exclude}
    return LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, task_type="CAUSAL_LM", **layers)


def not_adapted(model: str, resume: Path | None = None) -> str | None:
    """A pattern for all that lies outside the text model. A vision tower gets no gradient from text."""
    if resume:  # its optimiser fits only the layers that it was made with
        return json.loads((resume / "adapter_config.json").read_text()).get("exclude_modules")
    name = text_model_name(model)
    return rf"(?!{re.escape(name)}\.).*" if name else None


def build_trainer(
    out: Path, records: Path, server: str, resume: Path | None, worker: WorkerProcess | None, chat: Chat
) -> Any:
    """Call it on every rank. The first one has the `worker`."""
    run = runfolder.RunFolder(out)
    recipe, attempt = run.recipe, len(run.about["attempts"])
    model = recipe.model_source
    tokenizer = chat.tokenizer if chat.parse else compat.plain_responses(chat.tokenizer, chat.stops)

    sharded = os.environ.get("ACCELERATE_USE_FSDP") == "true"
    if sharded:  # on Jobs it is accelerate's configuration that asks for GPUs, and the plan has checked them
        torch.cuda.init()  # fail now, and never train on a rented machine's CPU
        args, attention = grpo_config(recipe, out, server, gpu=True), recipe.attention
    else:
        device = recipe.device if recipe.backend == "local" else "cpu"
        card = require_card(device)
        args = grpo_config(recipe, out, server, device != "cpu", card.trainer_dtype(recipe))
        args._n_gpu = min(1, args.n_gpu)  # or transformers would split the one row over all of the machine's cards
        attention = card.attention(recipe)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a kernel for each new shape

    compat.patch_trl(attention=attention or None, untie_head=sharded)
    async_grpo_trainer.AsyncRolloutWorker = watched(worker, out=out, chat=chat)
    set_seed(recipe.seed)  # TRL draws the adapter before it seeds
    trainer = AsyncGRPOTrainer(
        model=model,
        args=args,
        peft_config=lora_config(recipe, not_adapted(model, resume)),
        train_dataset=Dataset.from_dict({"prompt": [""]}),  # the worker reads the problems itself
        reward_funcs=reward_of(recipe, chat.stops),
        processing_class=tokenizer,
        callbacks=[FiniteWeights(), NoSignal()],
    )
    if not trainer._lora_sync:
        raise RunError("TRL would send merged weights over NCCL, and not the adapter alone. Its log says why.")
    if worker:
        events.tell("training", "Adapter-only vLLM sync enabled.")
    if recipe.init_adapter and not resume:
        set_peft_model_state_dict(trainer.model, load_file(out / runfolder.INIT / "adapter_model.safetensors"))
    _add_records_and_options(trainer, recipe, records, worker, attempt)
    return trainer


def _add_records_and_options(
    trainer: Any, recipe: Recipe, records: Path, worker: WorkerProcess | None, attempt: int
) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(recording.Recorder(records / runfolder.METRICS, trainer, recipe.keep_checkpoints))
    ReplicaKl(trainer, TrainedSamples(trainer, records / runfolder.ROLLOUTS, recipe.keep_rollouts))
    if recipe.lookahead and worker:
        Allowance(trainer, recipe, worker.ours["pace"])
        if recipe.ranks == 1:
            # accelerate's loader reads a micro-batch ahead: each step would wait for the next one's first rollouts.
            trls_loader = trainer.get_train_dataloader
            trainer.get_train_dataloader = lambda: trls_loader().base_dataloader
    if attempt > 1:  # a replica, or its mount, may still hold the last attempt's later versions
        compat.name_adapters(trainer, f"trl-policy-a{attempt}")
    if recipe.transport == "direct":  # only the proxy reads them, so on Jobs they can stay off the mount
        compat.publish_under(trainer, records)
    if recipe.sync == "background":
        publish_in_background(trainer, finish=False)  # the replicas end with the run
    if recipe.fast_step:
        speed_up(trainer.model, recipe.temperature)
    if recipe.share_prompts:
        share_prompts(trainer, recipe.context)
    if recipe.skip_zero_advantages:
        skip_zero_advantages(trainer)


class Snapshots(TrainerCallback):
    """Hands the adapter to the evaluator at step 0, every `every` steps and at the end. Add it on every rank."""

    def __init__(self, trainer: Any, evaluator: Evaluator | None, every: int, attempt: int) -> None:
        self._trainer, self._evaluator, self._every, self._attempt = trainer, evaluator, every, attempt

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self._take(0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        if step == state.max_steps or (self._every and step % self._every == 0):
            self._take(step)

    def _take(self, step: int) -> None:
        folder = snapshot_folder(Path(self._trainer.args.output_dir), step, self._attempt)
        compat.save_adapter(self._trainer, str(folder))
        if self._evaluator:
            self._evaluator.submit(folder)
