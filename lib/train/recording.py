"""Writes metrics.jsonl and marks checkpoints as complete."""

import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from .. import runfolder


def _line(entry: dict[str, Any]) -> str:
    numbers = {key: value if value is None or math.isfinite(value) else None for key, value in entry.items()}
    return json.dumps({"step": entry["step"], **numbers}) + "\n"


def rewind_metrics(path: Path, checkpoint: Path | None) -> None:
    """Start the file from the checkpoint's own history, so that steps which are trained again appear once."""
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"] if checkpoint else []
    runfolder.write_text(path, "".join(_line(entry) for entry in history if "loss" in entry))


class Recorder(TrainerCallback):
    def __init__(self, metrics: Path) -> None:
        self._metrics = metrics

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        entry = state.log_history[-1]
        if state.is_world_process_zero and "loss" in entry:  # not the closing summary
            entry["time"] = round(time.time(), 3)
            with self._metrics.open("a") as file:
                file.write(_line(entry))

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
            runfolder.seal(folder)
