"""One run on the stand-in, with all that a user brings: a data set, a reward and an environment.

It is launched three times. It trains to its end, is killed outright on its way further, and resumes.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import hf_hub_download

from lorakit.analysis import write_report
from lorakit.runfolder import is_complete, last_checkpoint, read_rows, read_run
from support import ROOT, TOY_ON_JOBS
from support.commands import Command, run_arguments
from support.stand_in_hub import COMMIT, StandInHub

pytestmark = pytest.mark.slow

ENVIRONMENT = '''
import moods

class Desk:
    def reset(self, mood, **_):
        self.mood, self.calls = mood, 0

    def multiply(self, a: int, b: int) -> str:
        """Multiplies.

        Args:
            a: One number.
            b: Another.
        """
        self.calls += 1
        return getattr(moods, self.mood)(a * b)

    def get_reward(self):
        return self.calls / 8
'''
MOODS = """
import time
fine = str
def tool_error(product): return product / 0
def tool_timeout(product): time.sleep(3600)
def context(product): return str(product) * 100
"""
REWARD = """
from lorakit.task.reward import last_boxed

def worth(worth, **_):
    return [float(last_boxed("\\\\boxed{" + each + "}")) for each in worth]
"""
WEIGHTS = "final-adapter/adapter_model.safetensors"
TROUBLES = ("tool_error", "tool_timeout", "context")

SETTINGS = {"model": "toy-tools", "dataset": "set.csv", "eval_dataset": "held.csv", "environment": "desk.py:Desk"}
SETTINGS |= {"prompt_column": "question", "answer_column": "total", "reward": "boxed,score.py:worth"}
SETTINGS |= {"tool_timeout_s": 0.5, "keep_rollouts": "all", "lookahead": 2, "eval_samples": 8, "sync": "pause"}
SETTINGS |= {"checkpoint_every": 8}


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


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    home = tmp_path_factory.mktemp("project")
    for name, source in {"desk.py": ENVIRONMENT, "moods.py": MOODS, "score.py": REWARD}.items():
        (home / name).write_text(source)
    for name, start in {"set.csv": 321, "held.csv": 421}.items():
        rows = [f"What is {n}*654?;{n * 654};{mood};2.5\n" for n, mood in enumerate(["fine", *TROUBLES], start)]
        (home / name).write_text("Question;Total;Mood;Worth\n" + "".join(rows))
    with StandInHub(home / "hub") as hub, contextlib.ExitStack() as commands:
        logs = (home / f"log-{number}" for number in itertools.count())

        def lorasync(*arguments, cwd=home):
            return commands.enter_context(Command(next(logs), *arguments, env=hub.env, cwd=cwd))

        def run(*options, **changes):
            return lorasync(*run_arguments("my-run", TOY_ON_JOBS, **SETTINGS | changes), *options)

        yield SimpleNamespace(hub=hub, lorasync=lorasync, run=run, out=home / "my-run")


@pytest.fixture(scope="module")
def first(shared):
    """Eight steps, detached and then followed, with a late replica and a mount that drops a file."""
    hub, settings = shared.hub, {"steps": 8, "replicas": 2, "transport": "direct"}
    hub.no_hardware_for.add("replica-1")
    detached = shared.run("--yes", "--detach", **settings)
    assert detached.finish() == 0, detached.output
    shared.remote = hub.run_folder(shared.out)
    hub.not_uploaded = {f"runs/{shared.remote.name}/final-adapter/adapter_model.safetensors"}
    following = shared.run(**settings)
    following.wait_until(lambda: "step 1/" in hub.job("trainer").log.read_text(), every=0.1)
    seen = SimpleNamespace(early_files=os.listdir(shared.remote))
    seen.trainer = next(p for p in hub.job("trainer").processes() if "lorakit.train.script" in p.cmdline()).environ()
    seen.replica = hub.job("replica-0").processes()[0].environ()
    let_the_late_replica_in(hub, following)
    assert following.finish() == 0 and not hub.running(), following.output

    seen.output, seen.jobs, seen.uploaded = detached.output + following.output, list(hub.jobs), list(hub.uploaded)
    seen.out = Path(shutil.copytree(shared.out, shared.out.with_name("after-8")))
    seen.remote = Path(shutil.copytree(shared.remote, shared.out.with_name("bucket-after-8")))
    return seen


def test_a_launch_trains_to_the_end_with_a_late_replica_and_a_second_command_only_follows(first):
    assert [job.name for job in first.jobs] == ["watchdog", "replica-0", "replica-1", "trainer"]
    assert [job.request["volumes"][0]["readOnly"] for job in first.jobs] == [True, True, True, False]
    assert "already running" in first.output and first.output.count("step 8/8") == 1
    assert is_complete(first.out / "final-adapter") and is_complete(first.remote / "checkpoint-8")
    assert [row["step"] for row in read_rows(first.out / "metrics.jsonl")] == list(range(1, 9))
    assert [row["step"] for row in read_rows(first.out / "eval.jsonl")] == [0, 8]
    assert {row["replica"] for row in read_rows(first.out / "routing.jsonl")} == {0, 1}
    assert first.trainer["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"


def test_the_trainers_log_is_shown_until_its_first_step_and_no_bar_of_xets_ever(first):
    assert "Adapter-only vLLM sync enabled" in first.output and "Data Upload" not in first.output
    assert re.search(r"^  \| .*Weight sync.*^step 1/", first.output, re.DOTALL | re.MULTILINE)
    assert "  | " not in first.output.partition("step 2/")[2]


def test_little_goes_through_the_mount_and_what_it_drops_is_uploaded(shared, first):
    assert not {"logs", "metrics.jsonl", "routing.jsonl"} & set(first.early_files)
    assert not (first.remote / ".vllm_lora").exists()
    receiver = Path(first.replica["PYTHONPATH"], "receiver.py")
    assert receiver.exists() and not receiver.resolve().is_relative_to(shared.hub.bucket_folder())
    assert "confirmed in the bucket" in first.output and not shared.hub.not_uploaded
    assert f"runs/{shared.remote.name}/best-adapter/adapter_model.safetensors" in first.uploaded
    assert is_complete(first.out / "best-adapter")


def test_the_jobs_run_the_code_that_launched_them(shared, first):
    assert Path(first.trainer["PYTHONPATH"].split(":")[0]).parent == first.jobs[-1].folder
    assert subprocess.run([shared.hub.job_python, "-Pc", "import lorasync"], capture_output=True).returncode == 1
    code = zipfile.ZipFile(next(shared.hub.bucket_folder().glob("code/*/code.zip")))
    assert {name.partition("/")[0] for name in code.namelist()} == {"lorakit", "lorasync"}
    assert code.read("lorasync/proxy/router.py") == (ROOT / "lib/proxy/router.py").read_bytes()


def test_the_bucket_is_private_and_no_secret_is_written_anywhere(shared, first):
    assert shared.hub.buckets == {"tester/lorasync": True}
    public = json.dumps([{**job.request, "secrets": None} for job in first.jobs]) + first.output
    files = [file for folder in (shared.hub.bucket_folder(), first.out) for file in folder.rglob("*") if file.is_file()]
    (receivers_secret,) = {job.request["secrets"]["LORASYNC_RECEIVER_SECRET"] for job in first.jobs[1:]}
    for secret in (shared.hub.token, receivers_secret):
        assert secret not in public and not [file for file in files if secret.encode() in file.read_bytes()]


def test_a_tool_that_fails_in_every_way_only_ends_its_rollout(first):
    metrics, rollouts = read_rows(first.out / "metrics.jsonl"), read_rows(first.out / "rollouts.jsonl")
    for recorded in (rollouts, read_rows(first.out / "eval_rollouts.jsonl")):
        assert {row["finish_reason"] for row in recorded} >= {"stop", *TROUBLES}
    for trouble in TROUBLES:
        assert sum(row.get(f"rollout/ended_by_{trouble}_total", 0) for row in metrics) > 0
    assert all(row["reward"] == row["rewards"]["boxed"] + row["rewards"]["Desk"] + 2.5 for row in rollouts)
    assert {row["rewards"]["Desk"] for row in rollouts if row["finish_reason"] in TROUBLES} <= {0, 1 / 8}
    assert "a tool call failed" in write_report(first.out).text


def test_the_run_is_found_from_a_machine_that_has_no_run_folder(shared, first, tmp_path):
    commands = {"status": "trainer      ", "logs": "step ", "stop": "already ended", "download": "runs/my-run"}
    for name, expected in commands.items():
        command = shared.lorasync(name, "my-run", cwd=tmp_path)
        assert command.finish() == 0 and expected in command.output, command.output
    assert is_complete(tmp_path / "runs/my-run/final-adapter")
    jobs = len(shared.hub.jobs)
    changed = shared.lorasync(*run_arguments("runs/my-run", "runs/my-run", seed=13), "--yes", cwd=tmp_path)
    assert changed.finish() == 2 and "seed: was 0, now 13" in changed.output and len(shared.hub.jobs) == jobs


def test_the_run_goes_on_and_resumes_after_its_job_is_killed_in_a_checkpoint(shared, first):
    hub, out, checkpoint = shared.hub, shared.out, shared.remote / "checkpoint-12"
    shutil.rmtree(shared.remote)  # the bucket has been cleaned, so the run goes on from what is here
    checkpoint.mkdir(parents=True)
    os.mkfifo(checkpoint / "optimizer.pt")  # with no reader, it holds the trainer still there
    killed = shared.run("--yes", steps=12)
    killed.wait_until((checkpoint / "adapter_model.safetensors").exists, every=0.3)
    hub.job("trainer").kill()
    assert killed.finish() == 1 and not hub.running() and last_checkpoint(shared.remote).name == "checkpoint-8"
    (checkpoint / "optimizer.pt").unlink()

    resumed = shared.run("--yes", steps=12)
    assert resumed.finish() == 0 and "Resuming from checkpoint-8" in resumed.output, resumed.output
    assert not hub.running()
    metrics = read_rows(out / "metrics.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, 13))
    assert metrics[:8] == read_rows(first.out / "metrics.jsonl")
    assert is_complete(out / "final-adapter") and "step 12 of 12" in (out / "final-adapter/README.md").read_text()
    assert [row["step"] for row in read_rows(out / "eval.jsonl")] == [0, 8, 12]
    assert (out / "ended-at-8" / WEIGHTS).read_bytes() == (first.out / WEIGHTS).read_bytes()
    assert {int(state["step"]) for state in torch.load(checkpoint / "optimizer.pt")["state"].values()} == {12}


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
    small = {"group_size": 2, "micro_batch": 1, "in_flight": 2, "queue_size": 2, "max_tokens": 4, "context": 512}
    settings = {"model": model, "dataset": dataset, "replicas": 2, "steps": 2, "sync_every": 1, **small}
    doctor = lorasync("doctor", TOY_ON_JOBS, *(f"--set={key}={value}" for key, value in settings.items()), "--yes")
    assert doctor.finish() == 0 and "49,152 tokens" in doctor.output, doctor.output

    launch = lorasync(*run_arguments("run", TOY_ON_JOBS, **settings), "--yes")
    launch.wait_until(lambda: "Adapter-only vLLM sync enabled" in launch.output, every=0.2)
    let_the_late_replica_in(hub, launch)
    assert launch.finish() == 0 and "no `doctor`" not in launch.output, launch.output
    assert is_complete(tmp_path / "run/final-adapter") and not hub.running()
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2]
    assert read_run(tmp_path / "run")["model_revision"] == COMMIT and COMMIT in hub.job("replica-0").command
