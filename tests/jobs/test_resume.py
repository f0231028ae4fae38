"""`kill -9`, then the same command: on this machine and on the stand-in, with one rank and with two."""

import contextlib
import json
import os
import shutil
from collections import Counter

import psutil
import pytest
import torch
from safetensors.torch import load_file

from lorakit.local import toy
from lorakit.runfolder import is_complete, last_checkpoint, read_rows, seal
from support import TOY_ON_JOBS
from support.commands import run_arguments

SMALL = {"steps": 9, "checkpoint_every": 3, "replicas": 1, "accumulation": 2, "sync_every": 2}
SMALL |= {"eval_every": 2, "eval_samples": 2, "keep_rollouts": "all", "in_flight": 16, "queue_size": 16}


def adam_steps(checkpoint):
    return {int(state["step"]) for state in torch.load(checkpoint / "optimizer.pt")["state"].values()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "ranks", "moment", "sync"),
    [
        ("local", 1, "in a checkpoint", "overlap"),
        ("local", 2, "between", "background"),
        ("jobs", 1, "between", "pause"),
        ("jobs", 2, "in a checkpoint", "pause"),
    ],
)
def test_a_killed_trainer_resumes_with_its_adapter_and_optimizer(hub, lorasync, tmp_path, backend, ranks, moment, sync):
    out, held_out = tmp_path / "run", tmp_path / "held_out.jsonl"
    held_out.write_text("".join(toy.HELD_OUT.read_text().splitlines(keepends=True)[:6]))
    small = SMALL | {"eval_dataset": held_out, "ranks": ranks, "sync": sync, "lookahead": int(sync == "background")}
    if backend == "local":
        arguments, folder = run_arguments(out, **small), out
    else:
        flavor, folder = "a10g-largex2" if ranks == 2 else "l4x1", hub.bucket_folder() / "runs/run"
        arguments = [*run_arguments(out, TOY_ON_JOBS, trainer_flavor=flavor, **small), "--yes"]

    # A pipe with no reader, where the trainer is going to write, holds it still at the chosen moment.
    first = lorasync(*arguments)
    first.wait_until(lambda: (folder / "run.json").exists())
    trap = folder / "checkpoint-6" / ("optimizer.pt" if moment == "in a checkpoint" else "rollout_state.json")
    trap.parent.mkdir()
    os.mkfifo(trap)
    if moment == "in a checkpoint":
        first.wait_until(lambda: (trap.parent / "adapter_model.safetensors").exists(), every=0.2)
    else:
        first.wait_until(lambda: (folder / ".vllm_lora/trl-policy-v3").exists(), every=0.02)  # after step 4
    for process in first.descendants() if backend == "local" else hub.job("trainer").processes():
        with contextlib.suppress(psutil.Error):
            if "lorakit.train.script" in process.cmdline() or "lorakit.launch.jobs.inside" in process.cmdline():
                process.kill()
    assert first.finish() == 1 and not hub.running()
    trap.unlink()

    assert last_checkpoint(folder).name == "checkpoint-3"
    saved = folder / "checkpoint-3/adapter_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(saved).items()}
    history = json.loads((folder / "checkpoint-3/trainer_state.json").read_text())["log_history"]

    second = lorasync(*arguments)
    republished = folder / ".vllm_lora/trl-policy-a2-v3/adapter_model.safetensors"
    assert second.finish() == 0, second.output
    assert "Resuming from checkpoint-3" in second.output and not hub.running()
    assert any(tensor.any() for name, tensor in weights.items() if "lora_B" in name)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in load_file(republished).items())
    assert adam_steps(folder / "checkpoint-9") == {9}
    rows = read_rows(out / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 10)) and is_complete(out / "final-adapter")
    assert [row["time"] for row in rows[:3]] == [entry["time"] for entry in history]
    assert rows[0]["batch/samples_per_step"] == 8 * ranks
    assert all(row["tokens/replica_0"] == row["batch/trained_tokens_per_step"] for row in rows)  # of every rank

    evaluations = read_rows(out / "eval.jsonl")
    assert [row["step"] for row in evaluations] == [0, 2, 4, 6, 8, 9] and is_complete(out / "best-adapter")
    assert len(read_rows(out / "eval_rollouts.jsonl")) == 6 * 6 * 2
    best = max((row["reward"], row["step"]) for row in evaluations)[1]
    assert f"after step {best} of 9" in (out / "best-adapter/README.md").read_text()
    groups = Counter((row["step"], row["group"]) for row in read_rows(out / "rollouts.jsonl"))
    assert set(groups.values()) == {8} and len({group for _, group in groups}) == len(groups) == 9 * ranks


def test_only_a_whole_checkpoint_counts(tmp_path):
    for step in (5, 10, 20, 30, 40):
        (tmp_path / f"checkpoint-{step}/shards").mkdir(parents=True)
        (tmp_path / f"checkpoint-{step}/shards/0").write_text("weights")
        seal(tmp_path / f"checkpoint-{step}")
    (tmp_path / "checkpoint-40/complete.json").write_text('{"sha')
    shutil.rmtree(tmp_path / "checkpoint-30/shards")  # the list was uploaded, and the files were not
    (tmp_path / "checkpoint-20/shards/0").write_text("wei")
    assert last_checkpoint(tmp_path).name == "checkpoint-10"
