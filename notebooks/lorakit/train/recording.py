"""Writes metrics.jsonl and marks checkpoints as complete."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from .. import runfolder
from ..runfolder.folder import metrics_row


class Recorder(TrainerCallback):
    """With the `trainer`, a checkpoint also records the right place in the data. `keep` is 0 to keep them all."""

    def __init__(self, metrics: Path, trainer: Any = None, keep: int = 0) -> None:
        self._metrics, self._trainer, self._most_kept = metrics, trainer, keep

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
            if self._trainer:
                self._note_next_prompt(folder / "rollout_state.json")
            # Not transformers' own limit, which would delete the last sealed checkpoint before this one is.
            runfolder.RunFolder(folder.parent).seal_checkpoint(state.global_step, self._most_kept)

    def _note_next_prompt(self, file: Path) -> None:
        """TRL resumes at the first group it has not trained on. One dropped as stale would pin that for good."""
        first = self._trainer.rollout_worker._loop_kwargs["dataset_start_index"]
        following = first + max(self._trainer._trained_groups) + 1
        runfolder.write_json(file, json.loads(file.read_text()) | {"prompt_index": following})
