"""TRL's async trainer for a recipe. It knows of other machines only a folder and a URL."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl.experimental.async_grpo import AsyncGRPOTrainer
from trl.trainer.utils import pad

from .. import runfolder, torch_quirks
from ..devices import require_card
from ..errors import RunError
from ..recipe import Recipe
from ..threads import Threads
from . import compat, recording
from .agreement import Agreement
from .config import grpo_config
from .cpu_step import speed_up_on_a_cpu
from .fast_step import speed_up
from .guards import FiniteWeights, NoSignal
from .pacing import Allowance
from .replica_kl import ReplicaKl
from .samples import TrainedSamples
from .shared_prompts import share_prompts
from .targets import outside_text_model, target_modules
from .zero_advantages import without_zero_advantages

ROLLOUT_STATE = "rollout_state.json"  # in a checkpoint, under TRL's name and with TRL's keys


class Trainer(AsyncGRPOTrainer):
    """TRL's loss, batches and sync, with this kit's worker, records and checks.

    Make it on every rank, and call `train`. Only the first rank has a `worker`. Checkpoints and published adapters go
    to `out`, and metrics.jsonl and rollouts.jsonl to `records`.
    """

    def __init__(
        self, recipe: Recipe, tokenizer: Any, worker: Any, out: Path, records: Path, server: str, resume: Path | None
    ) -> None:
        self.recipe = recipe
        self._threads = Threads()
        args = _prepare_trl(recipe, out, server)
        set_seed(recipe.seed)  # TRL draws the adapter before it seeds
        super().__init__(
            model=recipe.model_source,
            args=args,
            peft_config=lora_config(recipe, resume),
            train_dataset=Dataset.from_dict({"prompt": [""]}),  # the worker reads the problems itself
            processing_class=tokenizer,
            rollout_worker=worker,
        )
        if not self._lora_sync:
            raise RunError("TRL would send merged weights over NCCL, and not the adapter alone. Its log says why.")

        self.samples = TrainedSamples(records / runfolder.ROLLOUTS, recipe.keep_rollouts)
        self.replica_kl = ReplicaKl(self.accelerator.device)
        self._agreement: Agreement | None = Agreement(recipe, args)  # until the first update
        self._version_of_step = 0
        self.remove_callback(PrinterCallback)
        self.add_callback(_StepHooks(self))
        self.add_callback(FiniteWeights())
        self.add_callback(recording.Recorder(records / runfolder.METRICS, recipe.keep_checkpoints))
        self.add_callback(NoSignal())

        if worker and resume:
            self._take_up(json.loads((resume / ROLLOUT_STATE).read_text()))
        if worker and recipe.lookahead:
            Allowance(self, recipe, worker.pace)
        if recipe.fast_step:
            speed_up(self.model, recipe.temperature)
        elif self._is_plain_float32_on_a_cpu():
            speed_up_on_a_cpu(self.model, recipe.temperature)
        if recipe.share_prompts:
            share_prompts(self, recipe.context)

    def _is_plain_float32_on_a_cpu(self) -> bool:
        """Whether the weights are whole, nothing is cast, and the loss has no term for a router."""
        is_float32 = self.args.dtype == "float32" and self.accelerator.mixed_precision == "no"
        return self.args.use_cpu and is_float32 and not self.is_fsdp_enabled and not self.aux_loss_enabled

    def publish_as(self, prefix: str, folder: Path) -> None:
        """Publish versions as `{prefix}-vN`, in this folder's `.vllm_lora`."""
        self._lora_name = prefix
        self._lora_dir = os.path.abspath(folder / ".vllm_lora")

    def loop_settings(self) -> dict[str, Any]:
        """What TRL would give its own rollout loop, as far as ours uses it."""
        names = ["num_generations", "max_inflight_tasks", "queue_maxsize", "fork_threshold_tokens"]
        names += ["log_completions", "num_completions_to_print"]
        settings = {name: getattr(self.args, name) for name in names}
        return settings | {"vllm_server_url": self.args.vllm_server_base_url, "lora_name": self._lora_name}

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        plain = loader.base_dataloader
        plain.collate_fn = functools.partial(self._collate, plain.collate_fn)
        # accelerate's loader reads a micro-batch ahead: each step would wait for the next one's first rollouts.
        return plain if self.recipe.lookahead and self.recipe.ranks == 1 else loader

    def _collate(self, trls_collator: Callable[..., Any], examples: list[Any]) -> dict[str, Any]:
        """TRL's micro-batch, with `replicas`: for every token, who generated it, or -1."""
        (rows,) = examples
        self.samples.collated([sample for row in rows for sample in row])
        without_metrics = [[sample | {"metrics": {}} for sample in row] for row in rows]
        replicas = [torch.cat([_replica_of_each_token(sample) for sample in row]) for row in rows]
        return trls_collator([without_metrics]) | {"replicas": pad(replicas, padding_value=-1)}

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **options: Any) -> Any:
        self.samples.trained()
        if self.recipe.skip_zero_advantages and not self.aux_loss_enabled:  # a router's loss needs every token
            inputs = without_zero_advantages(inputs, self._metrics["train"])

        def observed_model(**arguments: Any) -> Any:
            outputs = model(**arguments)
            real = inputs["attention_mask"].bool()
            sampled = inputs["completion_mask"][real][1:].bool()
            self.observe(
                outputs["log_probs"].detach()[0][sampled],
                inputs["old_log_probs"][real][1:][sampled],
                inputs["replicas"][real][1:][sampled],
            )
            return outputs

        return super().compute_loss(observed_model, inputs, *args, **options)

    def training_step(self, *args: Any, **options: Any) -> Any:
        self._threads.adjust()
        loss = super().training_step(*args, **options)
        torch_quirks.release_spare_memory(self.recipe.device)
        return loss

    def observe(self, logprobs: torch.Tensor, sampled_logprobs: torch.Tensor, replicas: torch.Tensor) -> None:
        """Gets the trainer's and the sampler's log-probability of each sampled token of a micro-batch."""
        self.replica_kl.add(logprobs, sampled_logprobs, replicas)
        if self._agreement:
            self._agreement.add(logprobs, sampled_logprobs)

    def before_update(self) -> None:
        self._version_of_step = self.model_version  # a sync moves it before `after_step`
        if self._agreement:
            self._set_metrics(self._agreement.check(self.accelerator))
            self._agreement = None

    def after_step(self) -> None:
        self._set_metrics(self.replica_kl.take(self.accelerator))
        self._set_metrics(self.samples.end_step(self.state.global_step, self._version_of_step))

    def _set_metrics(self, figures: dict[str, float]) -> None:
        """In place of whatever TRL has gathered under these names."""
        for name, value in figures.items():
            self._metrics["train"][name] = [value]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """TRL would resume at the first group that it has not trained on, which a dropped one would pin for good."""
        if self.rollout_worker:
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            folder.mkdir(exist_ok=True)
            next_group = max(self.samples.groups) + 1
            state = {"prompt_index": next_group, "model_version": self.model_version}
            runfolder.write_json(folder / ROLLOUT_STATE, state)
        super()._save_checkpoint(model, trial)

    def _take_up(self, state: dict[str, int]) -> None:
        self.model_version = state["model_version"]
        self.rollout_worker.update_model_version(self.model_version)
        self.rollout_worker.settings["first_group"] = state["prompt_index"]


class _StepHooks(TrainerCallback):
    """transformers has no method to override at these two moments."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._trainer.before_update()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._trainer.after_step()


def lora_config(recipe: Recipe, resume: Path | None = None) -> LoraConfig:
    if resume:  # its optimiser fits only the layers that it was made with
        saved = json.loads((resume / "adapter_config.json").read_text())
        targets, excluded = saved["target_modules"], saved.get("exclude_modules")
    else:
        targets, excluded = target_modules(recipe), outside_text_model(recipe)
    return LoraConfig(
        r=recipe.rank,
        lora_alpha=recipe.alpha,
        task_type="CAUSAL_LM",
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        exclude_modules=excluded,
        revision=recipe.model_revision,
    )


def _prepare_trl(recipe: Recipe, out: Path, server: str) -> Any:
    """Make TRL load the model as this hardware needs it. Returns TRL's configuration."""
    sharded = os.environ.get("ACCELERATE_USE_FSDP") == "true"
    if sharded:  # on Jobs it is accelerate's configuration that asks for GPUs, and the plan has checked them
        torch.cuda.init()  # fail now, and never train on a rented machine's CPU
        args = grpo_config(recipe, out, server, gpu=True)
        attention = recipe.attention
    else:
        device = recipe.device if recipe.backend == "local" else "cpu"
        card = require_card(device)
        args = grpo_config(recipe, out, server, device != "cpu", card.trainer_dtype(recipe))
        args._n_gpu = min(1, args.n_gpu)  # or transformers would split the one row over all of the machine's cards
        attention = card.attention(recipe)
    torch_quirks.avoid_cudnn_attention()
    compat.patch_trl(attention=attention or None, untie_head=sharded, device=recipe.device)
    return args


def _replica_of_each_token(sample: dict[str, Any]) -> torch.Tensor:
    replica = sample["metrics"].origin.replica
    return torch.full((len(sample["input_ids"]),), -1 if replica is None else replica)
