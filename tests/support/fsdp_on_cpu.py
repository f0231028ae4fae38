"""One rank of the trainer script, under accelerate's FSDP2 code although there is no GPU. Takes the script's flags."""

import os
import runpy

import torch
import transformers.training_args
from accelerate import DistributedType, PartialState

from lorakit.train import compat, recording


class Witness(recording.Recorder):
    """Also keeps this rank's shards of the adapter and of Adam's state, as they are in memory."""

    def on_train_begin(self, args, state, control, optimizer, **_):
        self._keep("began", args, state, optimizer)

    def on_save(self, args, state, control, optimizer, **parts):
        super().on_save(args, state, control, **parts)
        self._keep("saved", args, state, optimizer)

    def _keep(self, moment, args, state, optimizer):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        held = [{"weight": weight.detach(), **optimizer.state.get(weight, {})} for weight in weights]
        shards = [{key: value if key == "step" else value.to_local() for key, value in one.items()} for one in held]
        torch.save(shards, self._metrics.with_name(f"{moment}-{state.global_step}-rank{args.process_index}.pt"))


if __name__ == "__main__":  # not in TRL's rollout worker, which imports this again
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=size)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    torch.cuda.init = lambda: None
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    patch_trl = compat.patch_trl
    compat.patch_trl = lambda **options: patch_trl(**options | {"attention": "sdpa"})
    recording.Recorder = Witness
    runpy.run_module("lorakit.train.script", run_name="__main__")
