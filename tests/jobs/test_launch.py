import contextlib
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from lorakit.runfolder import is_complete, read_rows
from support import ROOT, TOY_ON_JOBS
from support.commands import run_arguments

pytestmark = pytest.mark.slow


def let_the_late_replica_in(hub, launch):
    """The trainer is held still meanwhile, so that it cannot finish first."""
    job = hub.job("trainer")
    trainers = [process for process in job.processes() if "lorakit.train.script" in process.cmdline()]
    for process in trainers:
        process.suspend()
    hub.no_hardware_for.clear()

    def in_use():
        events = [row for file in job.folder.glob("*/records/*.jsonl") for row in read_rows(file)]
        return any(row.get("replica") == 1 and row.get("event") == "up" for row in events)

    launch.wait_until(in_use, every=0.5)
    for process in trainers:
        process.resume()


def test_a_launch_trains_to_the_end_with_a_late_replica_and_stops_them_all(hub, lorasync, tmp_path):
    out, remote = tmp_path / "my-run", hub.bucket_folder() / "runs/my-run"
    hub.not_uploaded = {"runs/my-run/final-adapter/adapter_model.safetensors"}
    hub.no_hardware_for.add("replica-1")
    settings = {"replicas": 2, "sync": "pause", "steps": 12, "checkpoint_every": 12, "transport": "direct"}
    settings |= {"eval_dataset": "toy", "eval_every": 12, "eval_samples": 1}
    launch = lorasync(*run_arguments(out, TOY_ON_JOBS, **settings), "--yes")
    launch.wait_until(lambda: hub.job("trainer") and "step  1/" in hub.job("trainer").log.read_text())
    assert not [*remote.glob("logs/*"), *remote.glob("metrics.jsonl"), *remote.glob("routing.jsonl")]
    trainer = next(p for p in hub.job("trainer").processes() if "lorakit.train.script" in p.cmdline())
    assert (Path(trainer.environ()["PYTHONPATH"].split(":")[0]).parent) == hub.job("trainer").folder  # the shipped code
    assert trainer.environ()["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    let_the_late_replica_in(hub, launch)
    assert launch.finish() == 0, launch.output

    assert not hub.running() and not hub.not_uploaded and hub.buckets == {"tester/lorasync": True}
    assert [job.name for job in hub.jobs] == ["watchdog", "replica-0", "replica-1", "trainer"]
    assert [job.request["volumes"][0]["readOnly"] for job in hub.jobs] == [True, True, True, False]
    assert "Adapter-only vLLM sync enabled" in launch.output and launch.output.count("step 12/12") == 1
    assert "confirmed in the bucket" in hub.job("trainer").log.read_text()
    assert is_complete(out / "final-adapter") and is_complete(remote / "checkpoint-12")
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == list(range(1, 13))
    assert [row["step"] for row in read_rows(out / "eval.jsonl")] == [0, 12] and is_complete(out / "best-adapter")
    assert ("PUT", "/bytes/tester/lorasync/runs/my-run/best-adapter/adapter_model.safetensors") in hub.requests
    assert read_rows(out / "eval_rollouts.jsonl") and read_rows(out / "rollouts.jsonl")
    assert {row["replica"] for row in read_rows(out / "routing.jsonl")} == {0, 1}

    (code,) = hub.bucket_folder().glob("code/*/code.zip")
    assert zipfile.ZipFile(code).read("lorasync/proxy/router.py") == (ROOT / "lib/proxy/router.py").read_bytes()
    public = json.dumps([{**job.request, "secrets": None} for job in hub.jobs]) + launch.output
    files = [file for folder in (hub.bucket_folder(), out) for file in folder.rglob("*") if file.is_file()]
    (receivers_secret,) = {job.request["secrets"]["LORASYNC_RECEIVER_SECRET"] for job in hub.jobs[1:]}
    for secret in (hub.token, receivers_secret):
        assert secret not in public and not [file for file in files if secret.encode() in file.read_bytes()]
    assert not (remote / ".vllm_lora").exists()  # the adapters stayed off the mount

    # From another machine, which has no run folder.
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    commands = {"status": "trainer      ", "logs": "step 12/12", "stop": "already ended", "download": "runs/my-run"}
    for name, expected in commands.items():
        command = lorasync(name, "my-run", cwd=elsewhere)
        assert command.finish() == 0 and expected in command.output, command.output
    assert is_complete(elsewhere / "runs/my-run/final-adapter")
    changed = lorasync(*run_arguments("my-run", TOY_ON_JOBS, **settings | {"seed": 13}), "--yes", cwd=elsewhere)
    assert changed.finish() == 2 and "seed: was 0, now 13" in changed.output
    assert len(hub.jobs) == 4


def test_a_copy_of_lib_ships_itself_and_its_task_and_a_second_command_only_follows(hub, lorasync, tmp_path):
    shutil.copytree(ROOT / "lib", tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "sums.csv").write_text("Question;Total;Worth\nWhat is 478+365?;0843;2.5\n")
    (tmp_path / "score.py").write_text(
        "from mine.task.reward import last_boxed\n"
        "def worth(answer, worth, **_):\n"
        "    return [float(w) * (last_boxed(f'\\\\boxed{{{a}}}') == '0843') for a, w in zip(answer, worth)]"
    )
    own = {"dataset": "sums.csv", "prompt_column": "question", "answer_column": "total", "reward": "score.py:worth"}
    arguments, mine = run_arguments("run", TOY_ON_JOBS, steps=2, **own), {"program": [sys.executable, "-m", "mine"]}
    assert lorasync(*arguments, "--yes", "--detach", **mine).finish() == 0
    again = lorasync(*arguments, **mine)
    assert again.finish() == 0 and "already running" in again.output, again.output
    assert len(hub.jobs) == 3 and "-m lorakit.launch.jobs.inside" in hub.job("trainer").request["command"][-1]
    assert is_complete(tmp_path / "run/final-adapter")
    (code,) = hub.bucket_folder().glob("code/*/code.zip")
    assert {name.partition("/")[0] for name in zipfile.ZipFile(code).namelist()} == {"lorakit", "lorasync", "mine"}
    assert [row["reward"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [2.5, 2.5]


@pytest.mark.skipif(not os.environ.get("LORASYNC_LONG_TESTS"), reason="takes minutes: set LORASYNC_LONG_TESTS=1")
def test_doctor_and_then_a_launch_with_a_hub_model(hub, lorasync, request, tmp_path):
    dataset = "toy"
    with contextlib.suppress(pytest.skip.Exception):  # the sanity set, where there is a copy
        dataset = request.getfixturevalue("sanity_file")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(model, name)
    hub.models[model] = Path(hf_hub_download(model, "model.safetensors")).parent
    hub.no_hardware_for.add("replica-1")
    small = {"group_size": 2, "micro_batch": 1, "in_flight": 2, "queue_size": 2, "max_tokens": 4, "context": 96}
    settings = {"model": model, "dataset": dataset, "replicas": 2, "steps": 2, "sync_every": 1, **small}
    doctor = lorasync("doctor", TOY_ON_JOBS, *(f"--set={key}={value}" for key, value in settings.items()), "--yes")
    assert doctor.finish() == 0 and "49,152 tokens" in doctor.output, doctor.output

    launch = lorasync(*run_arguments("run", TOY_ON_JOBS, **settings), "--yes")
    launch.wait_until(lambda: "Adapter-only vLLM sync enabled" in launch.output, every=0.2)
    let_the_late_replica_in(hub, launch)
    assert launch.finish() == 0 and "no `doctor`" not in launch.output, launch.output
    assert is_complete(tmp_path / "run/final-adapter") and not hub.running()
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2]
