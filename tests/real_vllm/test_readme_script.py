"""The script in lib's README, as printed, in an environment that has TRL and vLLM but not the kit."""

import contextlib
import json
import os
import re
from pathlib import Path

import pytest

from lorakit.local import toy
from support import ROOT
from support.commands import Command

pytestmark = pytest.mark.vllm

STEPS = 4
ON_A_CPU = "import runpy, trl_1_20; trl_1_20.run_on_a_cpu(); runpy.run_path('train.py', run_name='__main__')"
FLAGS = "--use_cpu --bf16 false --dtype float32 --token_budget 512 --max_concurrent_rollouts 16"


def test_two_of_them_share_one_replica_and_each_trains_on_its_own_weights(vllm_fleet, tmp_path):
    """With no staleness, the sampler's log-probabilities are the trainer's only if it had the trainer's weights."""
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "lib/README.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "lorasync").symlink_to(ROOT / "lib")
    options = {"program": [os.environ["LORASYNC_VLLM_PYTHON"], "-c", ON_A_CPU], "cwd": tmp_path}
    options["env"] = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
    flags = [*FLAGS.split(), "--model", toy.MODEL, "--replica", vllm_fleet.urls[0], "--max_steps", STEPS]
    flags += ["--max_staleness", 0, "--learning_rate", 0.01, "--max_completion_length", 48]
    with contextlib.ExitStack() as stack:
        commands = [
            stack.enter_context(
                Command(tmp_path / f"{seed}.log", *flags, "--seed", seed, "--output_dir", seed, **options)
            )
            for seed in (1, 2)
        ]
        for command in commands:
            assert command.finish() == 0, command.output
    for seed in (1, 2):
        history = json.loads((tmp_path / f"{seed}/checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]
        differences = [row["sampling/sampling_logp_difference/mean"] for row in history]
        print(differences)
        assert any(row["grad_norm"] for row in history[:-1]) and max(differences) < 1e-3
