"""proxy.py and train.py against real vLLM. test_jobs_image.py has launch.py's replica command."""

import sys

import pytest

from lorakit.launch.processes import free_ports
from lorakit.launch.services import TOKEN_ENV
from lorakit.local import toy
from support.by_hand import FOLDER, TOY_FLAGS, history
from support.commands import Command

pytestmark = pytest.mark.vllm


def test_the_toy_trains_on_a_real_replica(vllm_fleet, vllm_bucket, tmp_path):
    """Six syncs, so that one version is unloaded."""
    port, out = next(free_ports()), vllm_bucket / "by-hand"
    said_before = vllm_fleet.processes.log("replica-0")
    serve = [FOLDER / "proxy.py", "--port", port, "--replica", vllm_fleet.gateways[0], "--token-env", TOKEN_ENV]
    train = [FOLDER / "train.py", *TOY_FLAGS, "--model", toy.MODEL, "--output_dir", out, "--max_steps", 5]
    train += ["--gradient_accumulation_steps", 4, "--max_inflight_tasks", 16]
    train += ["--vllm_server_base_url", f"http://127.0.0.1:{port}"]
    with (
        Command(tmp_path / "proxy.log", *serve, program=[sys.executable]),
        Command(tmp_path / "train.log", *train, program=[sys.executable], env={"HF_HOME": str(tmp_path)}) as trainer,
    ):
        assert trainer.finish() == 0, trainer.output
    steps, said = history(out, 5), vllm_fleet.processes.log("replica-0")[len(said_before) :]
    assert len(steps) == 5 and steps[0]["kl"] < 1e-5 and any(row["grad_norm"] for row in steps)
    assert said.count('/v1/load_lora_adapter HTTP/1.1" 200') == 6
    assert said.count('/v1/unload_lora_adapter HTTP/1.1" 200') == 1
