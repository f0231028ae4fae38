"""The steps that need the vLLM image: pip on the image's package metadata, and real vLLM 0.27.1's parser."""

import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest

from lorakit.launch import load_recipe, plan
from lorakit.launch.jobs import shipping, specs, vllm_parser
from lorakit.presets import PRESETS
from lorasync.sync.courier import RECEIVER_FILE
from support import TOY_ON_JOBS
from support.by_hand import FOLDER
from support.stand_in_image import make_image

pytestmark = pytest.mark.vllm

PARSE = "import json, runpy, sys; [*map(runpy.run_path(sys.argv[1])['parse'], json.load(sys.stdin))]"


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_vllms_own_parser_accepts_the_replica_command_of_every_preset_and_of_by_hand():
    commands = [job["command"] for name in PRESETS for job in plan(load_recipe(name)).get("jobs", [])[1:-1]]
    commands.append(plan(load_recipe("run5", transport="direct"))["jobs"][1]["command"])
    by_hand = runpy.run_path(FOLDER / "launch.py")["VLLM"].split()
    commands.append(["vllm", "serve", "Qwen/Qwen2.5-Math-1.5B", *by_hand, "--seed", "1"])
    program = [os.environ["LORASYNC_VLLM_PYTHON"], "-P", "-c", PARSE, vllm_parser.__file__]
    said = output(*program, input=json.dumps(commands), env=os.environ | {"PYTHONPATH": str(RECEIVER_FILE.parent)})
    parsed = [line for line in said.splitlines() if line.startswith("ok  ")]
    assert len(parsed) == len(commands) >= 19
    for command, line in zip(commands, parsed, strict=True):
        assert f"would serve {command[command.index('serve') + 1]} with" in line


def test_the_install_step_resolves_on_the_images_packages_and_keeps_its_builds(tmp_path):
    python, code = make_image(tmp_path / "image"), tmp_path / "code"
    code.mkdir()
    for path, content in shipping.code_files(specs.Launch(load_recipe("run5"), "run", "user", "id")).items():
        if isinstance(content, bytes):
            (code / Path(path).name).write_bytes(content)

    def installed():
        listing = output(python, "-m", "pip", "list", "--format=freeze")
        return dict(line.split("==") for line in listing.splitlines())

    before = installed()
    script = plan(load_recipe("run5"))["jobs"][-1]["command"][-1].replace("/lora/code/LAUNCH", str(code))
    env = os.environ | {"PATH": f"{python.parent}:{os.defpath}", "TMPDIR": str(tmp_path), "PYTHONPATH": ""}
    output("bash", "-c", script.partition(" && exec ")[0], env=env | {"PIP_NO_COMPILE": "0"})  # 0 turns it off
    after = installed()
    assert (before["nvidia-nccl-cu13"], after["nvidia-nccl-cu13"]) == ("2.30.7", "2.29.7")  # the override, and torch's
    assert all(after[name] == before[name] for name in ("torch", "vllm", "triton", "numpy"))
    assert (after["trl"], after["transformers"]) == ("1.14.2", "5.27.1")
    assert set(specs.IN_THE_IMAGE) <= before.keys()


def failure_of(hub, lorasync, setting):
    doctor = lorasync("doctor", TOY_ON_JOBS, "--set", setting, "--yes")
    assert doctor.finish() == 1 and not hub.running(), doctor.output
    return doctor.output.partition("This check failed: ")[2]


def test_doctor_names_a_conflicting_pin(hub, lorasync, tmp_path):
    hub.pip_python = make_image(tmp_path / "image")
    failure = failure_of(hub, lorasync, "pip_packages=triton==3.6.0")
    assert failure.startswith("installing") and "triton==3.6.0" in failure and "triton==3.7.1" in failure, failure


def test_doctor_names_a_flag_that_vllm_does_not_know(hub, lorasync):
    hub.vllm_python = os.environ["LORASYNC_VLLM_PYTHON"]
    failure = failure_of(hub, lorasync, "vllm_args=--no-such-flag")
    assert "flags of a replica" in failure and "unrecognized arguments: --no-such-flag" in failure, failure
