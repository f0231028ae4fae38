"""proxy.py and train.py against real vLLM, and launch.py's replica command before its parser."""

import os
import runpy
import subprocess
import sys

import pytest

from lorakit.launch import load_recipe, replicas
from lorakit.launch.jobs import vllm_parser
from lorakit.launch.processes import free_ports
from lorakit.launch.services import TOKEN_ENV
from lorakit.local import toy
from support.by_hand import FOLDER, TOY_FLAGS, history
from support.commands import Command

pytestmark = pytest.mark.vllm


def test_the_toy_trains_on_a_real_replica(tmp_path):
    """Six syncs, so that one version is unloaded."""
    port, out = next(free_ports()), tmp_path / "run"
    with replicas(load_recipe(engine="vllm", replicas=1, bucket_lag_s=0.3), tmp_path) as fleet:
        serve = [FOLDER / "proxy.py", "--port", port, "--replica", fleet.gateways[0], "--token-env", TOKEN_ENV]
        train = [FOLDER / "train.py", *TOY_FLAGS, "--model", toy.MODEL, "--output_dir", out, "--max_steps", 5]
        train += ["--gradient_accumulation_steps", 4, "--max_inflight_tasks", 16]
        train += ["--vllm_server_base_url", f"http://127.0.0.1:{port}"]
        with (
            Command(tmp_path / "proxy.log", *serve, program=[sys.executable]),
            Command(
                tmp_path / "train.log", *train, program=[sys.executable], env={"HF_HOME": str(tmp_path)}
            ) as trainer,
        ):
            assert trainer.finish() == 0, trainer.output
        said = fleet.processes.log("replica-0")
    steps = history(out, 5)
    assert len(steps) == 5 and steps[0]["kl"] < 1e-5 and any(row["grad_norm"] for row in steps)
    assert said.count('/v1/load_lora_adapter HTTP/1.1" 200') == 6
    assert said.count('/v1/unload_lora_adapter HTTP/1.1" 200') == 1


def test_vllms_own_parser_accepts_the_replicas_flags():
    command = ["vllm", "serve", "Qwen/Qwen2.5-Math-1.5B", *runpy.run_path(FOLDER / "launch.py")["VLLM"].split()]
    program = [os.environ["LORASYNC_VLLM_PYTHON"], "-P", vllm_parser.__file__]
    done = subprocess.run([*program, *command, "--seed", "1"], capture_output=True, text=True)
    assert done.returncode == 0 and "would serve Qwen/Qwen2.5-Math-1.5B" in done.stdout, done.stdout + done.stderr
