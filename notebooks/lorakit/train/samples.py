"""Follows each sample from the rollout worker into the step that trains on it, and writes rollouts.jsonl."""

from collections import deque
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import TrainerCallback
from trl.experimental.async_grpo import async_grpo_trainer as trl

from .. import runfolder

NO_ADVANTAGE = 1e-6  # equal rewards can differ from their mean by rounding


class TrainedSamples(TrainerCallback):
    """Adds `replicas` to each batch: for every token, who generated it, or -1. Make it on every rank.

    On the first rank, `this_step` holds the samples of the step in progress. TRL collates a micro-batch ahead,
    so a sample counts only when its loss is computed.
    """

    def __init__(self, trainer: Any, file: Path, keep: int | Literal["all"]) -> None:
        self._trainer, self._file = trainer, file
        self._keep = None if keep == "all" else keep
        self._collated: deque[list[dict[str, Any]]] = deque()
        self.this_step: list[dict[str, Any]] = []
        self._trls_loader, trainer.get_train_dataloader = trainer.get_train_dataloader, self._loader
        self._trls_loss, trainer.compute_loss = trainer.compute_loss, self._loss
        trainer.add_callback(self)

    def _loader(self) -> Any:
        loader = self._trls_loader()
        self._trls_collate = loader.base_dataloader.collate_fn
        loader.base_dataloader.collate_fn = self._collate
        return loader

    def _collate(self, examples: list[Any]) -> dict[str, Any]:
        (rows,) = examples
        self._collated.append([sample for row in rows for sample in row])
        replicas = [torch.cat([_replica_of_each_token(sample) for sample in row]) for row in rows]
        return self._trls_collate(examples) | {"replicas": trl.pad(replicas, padding_value=-1)}

    def _loss(self, *args: Any, **options: Any) -> Any:
        if self._collated:
            self.this_step += self._collated.popleft()
        return self._trls_loss(*args, **options)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.this_step = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.this_step:
            return
        flat = sum(abs(sample["advantage"]) < NO_ADVANTAGE for sample in self.this_step)
        self._trainer._metrics["train"]["batch/equal_reward_frac"].append((flat, len(self.this_step)))
        groups = [rows for sample in self.this_step if (rows := sample["metrics"].group_rows)]
        if kept := [{"step": state.global_step, **row} for rows in groups[: self._keep] for row in rows]:
            runfolder.append_rows(self._file, kept)


def _replica_of_each_token(sample: dict[str, Any]) -> torch.Tensor:
    replica = sample["metrics"].origin.replica
    return torch.full((len(sample["input_ids"]),), -1 if replica is None else replica)
