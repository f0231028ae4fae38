"""Writes metrics.jsonl and marks checkpoints as complete."""

import time
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from .. import runfolder
from ..runfolder.folder import metrics_row


class Recorder(TrainerCallback):
    """Add it on every rank. It keeps the last `keep` checkpoints, or with 0 all of them."""

    def __init__(self, metrics: Path, keep: int = 0) -> None:
        self._metrics, self._most_kept = metrics, keep

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        entry = state.log_history[-1]
        if state.is_world_process_zero and "loss" in entry:  # not the closing summary
            entry["time"] = round(time.time(), 3)
            runfolder.append_rows(self._metrics, [metrics_row(entry)])

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        folder, model = Path(args.output_dir, f"checkpoint-{state.global_step}"), parts["model"]
        # Under FSDP2 the trainer writes only shards, which neither PEFT nor vLLM can load.
        shards = {name: v for name, v in model.state_dict().items() if "lora_" in name and isinstance(v, DTensor)}
        whole = {name: shard.full_tensor().cpu() for name, shard in shards.items()}  # on every rank
        if whole and state.is_world_process_zero:
            model.save_pretrained(str(folder), state_dict=whole, save_embedding_layers=False)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # every rank writes files of its own
        if state.is_world_process_zero:
            # Not transformers' own limit, which would delete the last sealed checkpoint before this one is.
            runfolder.RunFolder(folder.parent).seal_checkpoint(state.global_step, self._most_kept)
