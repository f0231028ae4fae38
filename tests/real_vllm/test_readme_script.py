"""The script in lib's README, as printed, in an environment that has TRL and vLLM but not the kit."""

import contextlib
import json
import os
import re
from pathlib import Path

import pytest

from lorakit.analysis import diagnose, load_run
from lorakit.local import toy
from lorasync.sync.strength import strength
from support import ROOT
from support.commands import Command

pytestmark = pytest.mark.vllm

STEPS = 4
ON_A_CPU = """
import json, pathlib, runpy, trl_1_20
trl_1_20.run_on_a_cpu()
script = runpy.run_path("train.py", run_name="__main__")
events = list(script["proxy"].records.events)
pathlib.Path(script["config"].output_dir, "events.json").write_text(json.dumps(events))
"""
FLAGS = "--use_cpu --bf16 false --dtype float32 --token_budget 512 --max_concurrent_rollouts 16"


def test_two_of_them_share_one_replica_and_one_never_gets_the_others_weights(vllm_fleet, tmp_path):
    """One has a learning rate of 0. However stale its rollouts are, their log-probabilities must be its own."""
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "lib/README.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "lorasync").symlink_to(ROOT / "lib")
    options = {"program": [os.environ["LORASYNC_VLLM_PYTHON"], "-c", ON_A_CPU], "cwd": tmp_path}
    options["env"] = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
    flags = [*FLAGS.split(), "--model", toy.MODEL, "--replica", vllm_fleet.urls[0], "--max_steps", STEPS]
    flags += ["--max_completion_length", 48]
    with contextlib.ExitStack() as stack:
        commands = []
        for name, rate in {"still": 0, "learning": 0.01}.items():
            own = ["--output_dir", name, "--learning_rate", rate]
            commands.append(stack.enter_context(Command(tmp_path / f"{name}.log", *flags, *own, **options)))
        for command in commands:
            assert command.finish() == 0, command.output
    history = json.loads((tmp_path / f"still/checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]
    differences = [row["sampling/sampling_logp_difference/mean"] for row in history]
    assert len(differences) == STEPS and max(differences) < 1e-5
    assert strength(tmp_path / f"learning/checkpoint-{STEPS}") > 0.01

    # Each published in the background: only the first version came with a pause, and the last was served.
    events = json.loads((tmp_path / "learning/events.json").read_text())
    published = [event["name"] for event in events if event["event"] == "published"]
    assert [event["event"] for event in events].count("pause") == 1
    assert published[-1] == f"trl-policy-v{STEPS + 1}" and "sync/versions_behind" in history[-1]
    assert diagnose(load_run(tmp_path / "learning")).missing == []
