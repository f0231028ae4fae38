"""The gap between trainer and sampler on the first step of healthy runs of SmolLM2, and of runs with a fault.

The sampler is the embedded engine, in this process, and the adapter is random. With the argument `vllm`, whole runs
use real vLLM in bfloat16, which LORASYNC_VLLM_PYTHON must name.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from lorakit.launch import load_recipe, replicas, run
from lorakit.launch.services import TOKEN_ENV
from lorakit.runfolder import METRICS, read_rows
from lorakit.train import agreement
from support import one_process

CASES = {
    "float32": {},
    "bfloat16 sampler": {"sampler": "bfloat16"},
    "bfloat16 on both sides": {"sampler": "bfloat16", "autocast": True},
    "bfloat16 on both sides, temperature 0.3": {"sampler": "bfloat16", "autocast": True, "temperature": 0.3},
    "fault: the sampler ignores the adapter": {"serves_the_adapter": False},
    "fault: the trainer's logits are halved": {"logit_scale": 0.5},
}


def first_step(folder, sampler="float32", autocast=False, serves_the_adapter=True, logit_scale=None, **settings):
    recipe = load_recipe("smol", steps=1, sync="overlap", skip_zero_advantages=False, eval_dataset="", **settings)
    trainer, loop = one_process.build(recipe, folder)
    trainer.model.config.logit_scale = logit_scale
    if autocast:
        trainer.compute_loss = torch.autocast("cpu", torch.bfloat16)(trainer.compute_loss)
    adapter = one_process.save_adapter(trainer, folder / "v1") if serves_the_adapter else None
    (row,) = one_process.train(trainer, loop, one_process.engine_as_replica(recipe, adapter, dtype=sampler))
    return figures_of(row)


def on_real_vllm(folder):
    settings = {"eval_dataset": "", "transport": "direct", "engine": "vllm", "skip_zero_advantages": False}
    with replicas(load_recipe("smol", vllm_args="--dtype bfloat16", **settings), folder) as fleet:
        settings |= {"replica_urls": ",".join(fleet.gateways), "replica_token_env": TOKEN_ENV}
        first = run(load_recipe("smol", steps=2, **settings), folder / "first")
        run(load_recipe("smol", steps=3, **settings), first)
        second = run(load_recipe("smol", steps=1, init_adapter=first, **settings), folder / "second")
    begun, _, resumed = read_rows(first / METRICS)
    (continued,) = read_rows(second / METRICS)
    rows = {"": begun, ", resumed": resumed, ", with init_adapter": continued}
    return {f"vLLM in bfloat16{name}": figures_of(row) for name, row in rows.items()}


def figures_of(row):
    figures = {"gap": row["first_step/gap"], "kl": row["kl"], "tokens": row["tokens/replica_0"]}
    return {name: float(f"{value:.3g}") for name, value in figures.items()}


if __name__ == "__main__":
    if sys.argv[1:] == ["vllm"]:
        with tempfile.TemporaryDirectory() as out:
            print(*on_real_vllm(Path(out)).items(), sep="\n")
    else:
        for name, case in CASES.items():
            with tempfile.TemporaryDirectory() as out, mock.patch.object(agreement, "FLOAT32_LIMIT", float("inf")):
                print(name, first_step(Path(out), **case), flush=True)
