"""Takes the sync off the trainer's clock, for TRL 1.14.2 and 1.20. This file works alone.

    trainer = AsyncGRPOTrainer(...)
    publish_in_background(trainer)

TRL keeps one version number, and this keeps two. The trainer's moves at every snapshot, as it would
with a pause, so TRL's staleness rule drops the same ages in optimiser steps. The rollout worker's
moves only once a version is served. A snapshot that is overtaken while it waits is never published.
"""

import shutil
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback


class PublishError(RuntimeError):
    """A version could not be saved or loaded. Raised at the end of the next training step."""


class Snapshot(NamedTuple):
    version: int
    tensors: dict[str, torch.Tensor]


def snapshot(model: Any, adapter: str, device: torch.device) -> dict[str, torch.Tensor]:
    """A copy of the adapter, named as PEFT saves it. Every rank must call it, to gather shards."""
    whole = {}
    for name, value in model.state_dict().items():
        if "lora_" in name and f".{adapter}." in name:
            is_shard = isinstance(value, DTensor)  # NCCL cannot gather one that is on the CPU
            whole[name] = value.to(device).full_tensor() if is_shard else value
    # Left to itself, PEFT asks the Hub whether the vocabulary has changed.
    named = get_peft_model_state_dict(model, whole, adapter, save_embedding_layers=False)
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in named.items()}


class BackgroundPublisher(TrainerCallback):
    """The trainer's thread takes snapshots, and one other thread saves and loads the newest."""

    def __init__(self, trainer: Any, finish: bool) -> None:
        self._trainer, self._finish = trainer, finish
        self._trls_sync = trainer._sync_weight_lora
        self._config: bytes | None = None  # adapter_config.json, once TRL has written the first
        self._changed = threading.Condition()
        self._next: Snapshot | None = None
        self._busy = False
        self._error: Exception | None = None
        self._figures: list[tuple[str, float]] = []
        self._unloaded = range(0)
        self.served = 0

    def sync(self, started: float) -> tuple[float, float, float]:
        """Stands in for TRL's `_sync_weight_lora`, and returns the same three time marks."""
        trainer, main = self._trainer, self._trainer.accelerator.is_main_process
        if self._config is None:  # no rollout can start before the first version, so wait for it
            marks = self._trls_sync(started)
            self.served = trainer.model_version
            config_file = self._folder(self.served) / "adapter_config.json"
            self._config = config_file.read_bytes() if main else b""
            oldest = self.served - trainer.args.max_staleness
            self._unloaded = range(oldest - 1, oldest)
            return marks
        model = trainer.accelerator.unwrap_model(trainer.model)
        tensors = snapshot(model, trainer._adapter_name, trainer.accelerator.device)
        copied = time.time()
        if main:
            trainer.model_version += 1
            self._submit(Snapshot(trainer.model_version, tensors))
            # Any further ahead, and every rollout would be stale before it began.
            self.wait(trainer.model_version - trainer.args.max_staleness)
        return started, started, copied

    def wait(self, version: int) -> None:
        """Block until this version or a later one is served. Raises if a publish has failed."""
        with self._changed:
            self._changed.wait_for(lambda: self.served >= version or self._error)
        if self._error:
            raise PublishError(f"Publishing an adapter in the background failed: {self._error}") from self._error

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer.accelerator.is_main_process:
            self.wait(0)
            with self._changed:
                figures, self._figures = self._figures, []
            figures.append(("sync/versions_behind", self._trainer.model_version - self.served))
            for name, value in figures:
                self._trainer._metrics["train"][name].append(float(value))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._finish and self._trainer.accelerator.is_main_process:
            self.wait(self._trainer.model_version)
        with self._changed:
            self._next = None

    def _submit(self, newest: Snapshot) -> None:
        with self._changed:
            self._figures.append(("sync/skipped_total", self._next is not None))
            self._next = newest
            if not self._busy:
                self._busy = True
                # A daemon: a load may wait for minutes, and must not keep an ended trainer alive.
                threading.Thread(target=self._work, name="adapter-publisher", daemon=True).start()

    def _work(self) -> None:
        try:
            while waiting := self._take():
                self._publish(waiting)
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _take(self) -> Snapshot | None:
        with self._changed:
            waiting, self._next = self._next, None
            self._busy = waiting is not None
            return waiting

    def _publish(self, adapter: Snapshot) -> None:
        trainer, started, folder = self._trainer, time.monotonic(), self._folder(adapter.version)
        staged = folder.with_name(f".{folder.name}.tmp")
        staged.mkdir(exist_ok=True)
        (staged / "adapter_config.json").write_bytes(self._config or b"")
        save_file(adapter.tensors, staged / "adapter_model.safetensors", metadata={"format": "pt"})
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)
        trainer.vllm_client.load_lora_adapter(folder.name, str(folder))
        if trainer.rollout_worker:
            trainer.rollout_worker.update_model_version(adapter.version)
        seconds = time.monotonic() - started

        # As in TRL, a folder outlives its unload by one publish, since vLLM may still read it.
        for version in self._unloaded:
            shutil.rmtree(self._folder(version), ignore_errors=True)
        self._unloaded = range(max(1, self._unloaded.stop), adapter.version - trainer.args.max_staleness)
        for version in self._unloaded:
            trainer.vllm_client.unload_lora_adapter(self._folder(version).name)
        with self._changed:
            self.served = adapter.version
            self._figures.append(("sync/publish_s", seconds))
            self._changed.notify_all()

    def _folder(self, version: int) -> Path:
        return Path(self._trainer._lora_dir, f"{self._trainer._lora_name}-v{version}")


def publish_in_background(trainer: Any, *, finish: bool = True) -> BackgroundPublisher:
    """Call on every rank, before `train`. With `finish`, training waits for the last snapshot.

    No load pauses generation. That needs vLLM 0.27.1 or later, or our proxy before an older one.
    """
    if not getattr(trainer, "_lora_sync", False):
        raise ValueError(
            "Background publishing needs TRL's adapter-only sync: an AsyncGRPOTrainer with a plain "
            "LoRA peft_config, and a server with --enable-lora and no data parallelism."
        )
    publisher = BackgroundPublisher(trainer, finish)
    trainer._sync_weight_lora = publisher.sync
    trainer.add_callback(publisher)
    return publisher
