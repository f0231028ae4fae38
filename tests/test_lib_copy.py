"""People copy this code, so it must work under another name and with nothing else around it."""

import asyncio
import json
import shutil
import subprocess
import sys
import urllib.request
import venv

import pytest

from lorakit.launch.processes import free_ports
from lorakit.runfolder import read_rows
from support import ROOT
from support.commands import Command, run_arguments
from support.fake_replica import FakeReplica, write_adapter

NEEDS = ["aiohttp", "msgspec", "prometheus-client", "uvloop"]


@pytest.mark.slow
async def test_proxy_and_sync_alone_in_an_environment_without_torch(tmp_path):
    for part in ("proxy", "sync"):
        shutil.copytree(ROOT / "lib" / part, tmp_path / "mine" / part)
    venv.create(tmp_path / "env", with_pip=True)
    python = str(tmp_path / "env/bin/python")
    subprocess.run([python, "-m", "pip", "install", "--quiet", *NEEDS], check=True, capture_output=True)
    replica, port = await FakeReplica().start(), next(free_ports())

    def post(path, body):
        return urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()).read()

    arguments = ["-m", "mine.proxy", "--port", port, "--replica", replica.url]
    with Command(tmp_path / "log", *arguments, program=[python], cwd=tmp_path) as command:
        command.wait_until(lambda: "Proxy for" in command.output)
        load = {"lora_name": "v1", "lora_path": write_adapter(tmp_path / "v1", effect=3)}
        await asyncio.to_thread(post, "/v1/load_lora_adapter", load)
        assert (
            json.loads(await asyncio.to_thread(post, "/v1/completions", {"model": "v1", "prompt": "a"}))["weights"] == 3
        )
        command.process.terminate()
        assert command.finish() == 0
    await replica.stop()


@pytest.mark.slow
def test_a_copy_of_lib_under_another_name_trains_with_the_installed_kit(tmp_path):
    shutil.copytree(ROOT / "lib", tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "score.py").write_text("def short(completion_ids, **_):\n    return [-len(i) for i in completion_ids]")
    arguments = run_arguments("run", steps=2, replicas=1, rank=3, reward="score.py:short", bucket_lag_s=0.5)
    with Command(tmp_path / "log", *arguments, program=[sys.executable, "-m", "mine"], cwd=tmp_path) as command:
        assert command.finish() == 0, command.output
    assert "uses the installed kit" in command.output
    assert [row["rewards/short"] < 0 for row in read_rows(tmp_path / "run/metrics.jsonl")] == [True, True]


async def test_the_command_exits_and_names_a_wrong_replica(tmp_path):
    replicas = [await FakeReplica(seed, max_loras=slots).start() for seed, slots in enumerate((6, 5))]
    arguments = [
        "proxy",
        "--port",
        0,
        "--max-staleness",
        4,
        "--context",
        4096,
        *(f"--replica={replica.url}" for replica in replicas),
    ]
    with Command(tmp_path / "log", *arguments) as command:
        assert await asyncio.to_thread(command.finish) == 2
    assert f"replica 1 ({replicas[1].url}) has --max-loras 5" in command.output
    for replica in replicas:
        await replica.stop()


def test_the_proxy_command_imports_nothing_heavy():
    code = "import sys, lorasync.cli, lorasync.proxy.command; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "pydantic", "numpy", "huggingface_hub"} & set(modules)
