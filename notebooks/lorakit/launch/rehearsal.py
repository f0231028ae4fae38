"""The end of `lorasync doctor`'s Job in the vLLM image: what the trainer does first, short of using a GPU."""

import argparse
import importlib
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from .. import runfolder
from ..errors import InputError
from .jobs.hardware import ATTENTION_KERNEL
from .jobs.specs import CHECKING, PASSED
from .task import check_prepared


def rehearse(out: Path) -> None:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "trl", "transformers"))
    print(f"{PASSED}install: {versions}")

    print(f"{CHECKING}importing the trainer and the proxy")
    for name in (".in_job", "lorasync.proxy.command", "..train.script", "..train.trainer"):
        importlib.import_module(name, __package__)
    from ..train.config import grpo_config

    recipe = runfolder.RunFolder(out).recipe
    grpo_config(recipe, Path(tempfile.mkdtemp()), "http://127.0.0.1:1", gpu=False)
    print(f"{PASSED}imports: the proxy and the trainer, and TRL accepts the settings")

    print(f"{CHECKING}loading the tokenizer, the model's configuration and the problems, and calling the reward")
    check_prepared(out, lambda line: print(f"{PASSED}{line}"))

    if recipe.attention != "sdpa":
        _load_kernel(recipe.attention or ATTENTION_KERNEL)


def _load_kernel(name: str) -> None:
    """Through `get_kernel`, as the trainer will. The build follows torch's CUDA version, so it is the same one."""
    print(f"{CHECKING}loading the attention kernel {name}")
    from transformers.integrations.hub_kernels import load_and_register_attn_kernel

    try:
        load_and_register_attn_kernel(name)
        print(f"{PASSED}attention kernel: {name} loads")
    except ValueError as error:
        if "libcuda.so.1: cannot open" not in str(error):  # the driver, which only a machine with a GPU has
            raise InputError(f"{error}\nChoose another revision or kernel with `attention`, or sdpa.") from None
        print(f"{PASSED}attention kernel: {name} loads as far as the GPU's driver")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a prepared run folder")
    try:
        rehearse(parser.parse_args().out)
    except InputError as error:
        sys.exit(f"error: {error}")
