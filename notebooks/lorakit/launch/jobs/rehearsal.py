"""The end of `lorasync doctor`'s Job in the vLLM image: what the trainer does first, short of using a GPU."""

import argparse
import importlib
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from ... import runfolder
from ...errors import InputError
from ...recipe import Recipe
from ..task import check_prepared
from .hardware import ATTENTION_KERNEL
from .specs import CHECKING, PASSED


def rehearse(out: Path) -> None:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "trl", "transformers"))
    print(f"{PASSED}install: {versions}")

    print(f"{CHECKING}importing the trainer and the proxy")
    for name in (".inside", "...proxy.command", "...train.script", "...train.trainer"):
        importlib.import_module(name, __package__)
    from ...train.config import grpo_config

    recipe = Recipe(**runfolder.read_run(out)["recipe"])
    grpo_config(recipe, Path(tempfile.mkdtemp()), "http://127.0.0.1:1", gpu=False)
    print(f"{PASSED}imports: the proxy and the trainer, and TRL accepts the settings")

    print(f"{CHECKING}loading the tokenizer, the model's configuration and the problems, and calling the reward")
    check_prepared(out, lambda line: print(f"{PASSED}{line}"))

    print(f"{CHECKING}fetching the attention kernel")
    import kernels
    from transformers.integrations.hub_kernels import get_attn_kernel_version

    # The build is chosen by torch's own CUDA version, so this is the one that the trainer will load.
    build = kernels.install_kernel(ATTENTION_KERNEL, version=get_attn_kernel_version(ATTENTION_KERNEL))
    print(f"{PASSED}attention kernel: {ATTENTION_KERNEL} has the build {build.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a prepared run folder")
    try:
        rehearse(parser.parse_args().out)
    except InputError as error:
        sys.exit(f"error: {error}")
