"""People install `lib` alone or copy it, so it must work under another name and with nothing else around it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request
import venv

import pytest

from lorakit.runfolder import read_rows
from lorasync import __version__
from support import ROOT
from support.commands import Command, run_arguments
from support.fake_replica import FakeReplica, on_a_thread, write_adapter

README = (ROOT / "lib/README.md").read_text()
COPIED_TESTS = os.environ.get("LORASYNC_COPIED_TESTS", "own_weights or from_python or secrets or receiver")


def copy(source, target):
    return shutil.copytree(ROOT / source, target, ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info"))


def typed(start):
    """The README's block of commands that starts so."""
    (block,) = [block for block in re.findall(r"```bash\n(.*?)```", README, re.DOTALL) if block.startswith(start)]
    return block


class Light:
    """A new environment, in which the README's trial has been typed."""

    def __init__(self, folder):
        venv.create(folder / "env", with_pip=True)
        self.bin = folder / "env/bin"
        for part in ("lib", "tests/lib"):
            copy(part, folder / "clone" / part)
        self.trial = self.shell(typed("pip install ./lib"), folder / "clone")
        self.packages = self.shell("pip list --format=freeze", folder).stdout
        shutil.rmtree(folder / "clone")

    def shell(self, script, cwd, status=0, **env):
        env = os.environ | {"PATH": f"{self.bin}:{os.environ['PATH']}", "PYTHONPATH": ""} | env
        done = subprocess.run(["bash", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Light(tmp_path_factory.mktemp("light"))


def without_the_installed_one(folder):
    (folder / "lorasync.py").write_text("raise ImportError('the copy is meant')")


@pytest.mark.slow
def test_the_readmes_trial_works_as_typed_and_installs_nothing_heavy(shared):
    both, one = "4 from replica 0, 4 from replica 1", "8 from replica 0"
    assert re.findall(r"8 rollouts: (.*)", shared.trial.stdout) == [both, one, both]
    assert f"lorasync=={__version__}" in shared.packages
    assert not re.search(r"^(torch|trl|numpy|pydantic)", shared.packages, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("program", ["lorasync proxy", "python -m mine proxy", "python -m two_folders.proxy"])
def test_the_light_install_and_each_kind_of_copy_serve_as_the_proxy(shared, tmp_path, program):
    copy("lib", tmp_path / "mine")
    for part in ("proxy", "sync"):
        copy(f"lib/{part}", tmp_path / "two_folders" / part)
    without_the_installed_one(tmp_path)
    name, *words = program.split()
    options = {"program": [shared.bin / name, *words], "cwd": tmp_path}
    with (
        on_a_thread(FakeReplica()) as replica,
        Command(tmp_path / "log", "--port", 0, "--replica", replica.url, **options) as command,
    ):
        url = command.wait_until(lambda: re.search(r"Proxy for 1 replicas on (\S+)\n", command.output))[1]

        def post(path, body):
            return urllib.request.urlopen(url + path, json.dumps(body).encode()).read()

        post("/v1/load_lora_adapter", {"lora_name": "v1", "lora_path": write_adapter(tmp_path / "v1", effect=3)})
        assert json.loads(post("/v1/completions", {"model": "v1", "prompt": "a"}))["weights"] == 3
        command.process.terminate()
        assert command.finish() == 0


@pytest.mark.slow
def test_the_sync_works_when_copied_alone(shared, tmp_path):
    copy("lib/sync", tmp_path / "adapters")
    without_the_installed_one(tmp_path)
    shared.shell("python -c 'from adapters import Sync'", tmp_path)


@pytest.mark.slow
def test_a_renamed_copy_passes_its_tests(shared, tmp_path):
    """A part of them, since all run under the first name. LORASYNC_COPIED_TESTS=test runs them all."""
    copy("lib", tmp_path / "mine")
    settings = copy("tests/lib", tmp_path / "tests/lib") / "harness/__init__.py"
    settings.write_text(settings.read_text().replace('PACKAGE = "lorasync"', 'PACKAGE = "mine"'))
    without_the_installed_one(tmp_path)
    done = shared.shell(typed("pip install pytest"), tmp_path, PYTEST_ADDOPTS=f"-k '{COPIED_TESTS}'")
    print(done.stdout.splitlines()[-1])
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 50


@pytest.mark.slow
@pytest.mark.parametrize("script", ["lorasync run laptop", "python -m mine plan run5"])
def test_without_the_kit_all_else_names_what_it_needs(shared, tmp_path, script):
    copy("lib", tmp_path / "mine")
    done = shared.shell(script, tmp_path, status=2)
    assert "needs the package lorakit: install the whole project" in done.stderr


@pytest.mark.slow
def test_a_copy_of_lib_under_another_name_trains_with_the_installed_kit(tmp_path):
    copy("lib", tmp_path / "mine")
    (tmp_path / "score.py").write_text("def short(completion_ids, **_):\n    return [-len(i) for i in completion_ids]")
    arguments = run_arguments("run", steps=2, replicas=1, rank=3, reward="score.py:short", bucket_lag_s=0.5)
    with Command(tmp_path / "log", *arguments, program=[sys.executable, "-m", "mine"], cwd=tmp_path) as command:
        assert command.finish() == 0, command.output
    assert "uses the installed kit" in command.output
    assert [row["rewards/short"] < 0 for row in read_rows(tmp_path / "run/metrics.jsonl")] == [True, True]


def test_the_folder_says_what_the_project_says():
    assert f"Version {__version__}" in README
    files = {file.name for file in (ROOT / "lib").rglob("*.py")}
    assert set(re.findall(r"(\w+\.py)`", README)) - {"train.py"} <= files
    assert (ROOT / "lib/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    light, whole = (tomllib.loads((ROOT / f / "pyproject.toml").read_text())["project"] for f in ("lib", "."))
    assert len(light["dependencies"]) == 4 and set(light["dependencies"]) <= set(whole["dependencies"])


def test_the_command_exits_and_names_each_wrong_replica(tmp_path):
    with on_a_thread(FakeReplica(0, max_model_len=512)) as short, on_a_thread(FakeReplica(1, max_loras=5)) as small:
        flags = ["--port", 0, "--max-staleness", 4, "--context", 4096, "--replica", short.url, "--replica", small.url]
        with Command(tmp_path / "log", "proxy", *flags) as command:
            assert command.finish() == 2
    assert f"replica 0 ({short.url}) has --max-model-len 512, and the trainer needs 4096" in command.output
    assert f"replica 1 ({small.url}) has --max-loras 5" in command.output


def test_the_proxy_command_imports_nothing_heavy():
    code = "import sys, lorasync.cli, lorasync.proxy.command; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "pydantic", "numpy", "huggingface_hub"} & set(modules)
