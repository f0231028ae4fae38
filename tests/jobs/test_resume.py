"""Two ranks, cut short: by `kill -9` on this machine, and by one rank's fault under real `accelerate launch`."""

import contextlib
import json
import os
import re
import shutil
from collections import Counter

import psutil
import pytest
import torch
from safetensors.torch import load_file

from lorakit.launch import load_recipe
from lorakit.launch.prepare import prepare
from lorakit.local import toy
from lorakit.runfolder import is_complete, last_checkpoint, read_rows, seal
from support import TOY_ON_JOBS
from support.commands import run_arguments

SMALL = {"ranks": 2, "steps": 9, "checkpoint_every": 3, "replicas": 1, "accumulation": 2, "sync_every": 2}
SMALL |= {"eval_every": 2, "eval_samples": 2, "keep_rollouts": "all", "in_flight": 16, "queue_size": 16}


def adam_steps(checkpoint):
    return {int(state["step"]) for state in torch.load(checkpoint / "optimizer.pt")["state"].values()}


def trap(file):
    """A pipe with no reader holds a rank still where it is going to write this file."""
    file.parent.mkdir(exist_ok=True)
    os.mkfifo(file)
    return file


@pytest.mark.slow
def test_a_killed_trainer_resumes_with_its_adapter_and_optimizer(lorasync, tmp_path):
    out, held_out = tmp_path / "run", tmp_path / "held_out.jsonl"
    held_out.write_text("".join(toy.HELD_OUT.read_text().splitlines(keepends=True)[:6]))
    settings = SMALL | {"eval_dataset": held_out, "sync": "background", "lookahead": 1}
    prepare(load_recipe(**settings), out)
    pipe = trap(out / "checkpoint-6/rollout_state.json")
    first = lorasync(*run_arguments(out, **settings))
    first.wait_until(lambda: (out / ".vllm_lora/trl-policy-v3").exists(), every=0.2)  # after step 4
    for process in first.descendants():
        with contextlib.suppress(psutil.Error):
            if "lorakit.train.script" in process.cmdline():
                process.kill()
    assert first.finish() == 1
    pipe.unlink()

    assert last_checkpoint(out).name == "checkpoint-3"
    saved = out / "checkpoint-3/adapter_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(saved).items()}
    history = json.loads((out / "checkpoint-3/trainer_state.json").read_text())["log_history"]

    second = lorasync(*run_arguments(out, **settings))
    republished = out / ".vllm_lora/trl-policy-a2-v3/adapter_model.safetensors"
    assert second.finish() == 0 and "Resuming from checkpoint-3" in second.output, second.output
    assert any(tensor.any() for name, tensor in weights.items() if "lora_B" in name)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in load_file(republished).items())
    assert adam_steps(out / "checkpoint-9") == {9}
    rows = read_rows(out / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 10)) and is_complete(out / "final-adapter")
    assert [row["time"] for row in rows[:3]] == [entry["time"] for entry in history]
    assert rows[0]["batch/samples_per_step"] == 8 * 2
    assert all(row["tokens/replica_0"] == row["batch/trained_tokens_per_step"] for row in rows)  # of every rank

    evaluations = read_rows(out / "eval.jsonl")
    assert [row["step"] for row in evaluations] == [0, 2, 4, 6, 8, 9] and is_complete(out / "best-adapter")
    assert len(read_rows(out / "eval_rollouts.jsonl")) == 6 * 6 * 2
    best = max((row["reward"], row["step"]) for row in evaluations)[1]
    assert f"after step {best} of 9" in (out / "best-adapter/README.md").read_text()
    groups = Counter((row["step"], row["group"]) for row in read_rows(out / "rollouts.jsonl"))
    assert set(groups.values()) == {8} and len({group for _, group in groups}) == len(groups) == 9 * 2


@pytest.mark.slow
def test_on_jobs_a_rank_that_raises_and_one_that_hangs_name_their_cause(hub, lorasync, tmp_path):
    out = tmp_path / "run"
    settings = {"ranks": 2, "trainer_flavor": "a10g-largex2", "checkpoint_every": 2, "step_timeout_s": 20}
    remote = hub.run_folder(prepare(load_recipe(TOY_ON_JOBS, **settings), out).path)

    def cause_of_failure(obstruct):
        """From the Job's own log. What is obstructed is a file of the checkpoint that only rank 1 writes."""
        jobs, launch = len(hub.jobs), lorasync(*run_arguments(out, TOY_ON_JOBS, **settings), "--yes")
        launch.wait_until(lambda: len(hub.jobs) > jobs, every=0.2)
        obstruct(remote / "checkpoint-4/rng_state_1.pth")
        assert launch.finish() == 1 and not hub.running(), launch.output
        assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == [1, 2, 3, 4]
        cause = hub.job("trainer").log.read_text().partition("error: ")[2]
        assert cause.splitlines()[-2] in launch.output
        return cause

    cause = cause_of_failure(lambda file: file.mkdir(parents=True))
    assert re.search(r"^Rank 1 raised \w+: .*(Is a directory|cannot be opened)", cause, re.MULTILINE), cause
    assert "ChildFailedError" not in cause and "in _save_rng_state" in (out / "logs/trainer.log").read_text()

    shutil.rmtree(remote / "checkpoint-4")
    complaint, first_rank, second_rank = re.split(r"^Rank \d, ", cause_of_failure(trap), flags=re.MULTILINE)
    assert "after waiting 20 s for a step" in complaint
    assert "Resuming from checkpoint-2" in hub.job("trainer").log.read_text()
    assert "in barrier" in first_rank and "in _save_rng_state" in second_rank
    assert "in _save_rng_state" in (out / "logs/stacks.log").read_text()


def test_only_a_whole_checkpoint_counts(tmp_path):
    for step in (5, 10, 20, 30, 40):
        (tmp_path / f"checkpoint-{step}/shards").mkdir(parents=True)
        (tmp_path / f"checkpoint-{step}/shards/0").write_text("weights")
        seal(tmp_path / f"checkpoint-{step}")
    (tmp_path / "checkpoint-40/complete.json").write_text('{"sha')
    shutil.rmtree(tmp_path / "checkpoint-30/shards")  # the list was uploaded, and the files were not
    (tmp_path / "checkpoint-20/shards/0").write_text("wei")
    assert last_checkpoint(tmp_path).name == "checkpoint-10"
