"""The script in lib's README, as printed, in an environment that has TRL and vLLM but not the kit."""

import contextlib
import json
import os
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lorakit.local import toy
from support import ROOT
from support.adapters import logprobs_of, toy_prompts
from support.commands import Command

pytestmark = pytest.mark.vllm

STEPS = 4
ON_A_CPU = "import runpy, trl_1_20; trl_1_20.run_on_a_cpu(); runpy.run_path('train.py', run_name='__main__')"
FLAGS = "--use_cpu --bf16 false --dtype float32 --token_budget 512 --max_concurrent_rollouts 16"


def distance(own, other):
    """The mean difference in log-probability that a script would log, if it were served the other's adapter."""
    policies = [PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(toy.MODEL), f) for f in (other, own)]
    torch.manual_seed(0)
    differences = []
    for prompt in toy_prompts(8):
        tokens = policies[0].generate(torch.tensor([prompt]), do_sample=True, max_new_tokens=48)[0].tolist()
        theirs, ours = (torch.tensor(logprobs_of(policy, prompt, tokens[len(prompt) :])) for policy in policies)
        differences.append(theirs - ours)
    return torch.cat(differences).abs().mean().item()


def check_own_weights(folder):
    """vLLM's CPU build holds adapters in bfloat16, so even the right weights differ a little."""
    mixed_up = distance(*(f"{folder}/{seed}/.vllm_lora/trl-policy-v{STEPS}" for seed in (1, 2)))
    for seed in (1, 2):
        history = json.loads((folder / f"{seed}/checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]
        differences = [row["sampling/sampling_logp_difference/mean"] for row in history]
        print(differences, mixed_up)
        assert len(differences) == STEPS and max(differences) < mixed_up / 5, (differences, mixed_up)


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
    check_own_weights(tmp_path)
