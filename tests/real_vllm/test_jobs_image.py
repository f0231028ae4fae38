"""The commands that Jobs run, tried on real vLLM 0.27.1's environment in place of its image."""

import json
import os
import subprocess
import venv
from pathlib import Path

import pytest

from lorasync.launch import load_recipe, plan
from lorasync.launch.jobs import shipping, specs
from lorasync.presets import PRESETS

pytestmark = pytest.mark.vllm

PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
for command in json.load(sys.stdin):
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(command[1:])
    serve.validate(args)
    print("PARSED", args.model_tag, args.max_loras, args.max_lora_rank, args.logprobs_mode, args.enable_lora)
"""


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_vllms_own_parser_accepts_every_presets_replica_command():
    commands = [job["command"] for name in PRESETS for job in plan(load_recipe(name)).get("jobs", [])[1:-1]]
    lines = output(os.environ["LORASYNC_VLLM_PYTHON"], "-P", "-c", PARSE, input=json.dumps(commands)).splitlines()
    parsed = [line for line in lines if line.startswith("PARSED")]
    assert parsed == ["PARSED Qwen/Qwen2.5-Math-1.5B 6 1 processed_logprobs True"] * 17


def test_the_install_step_leaves_torch_and_vllm_alone_and_the_trainer_imports(tmp_path):
    venv.create(tmp_path / "image", with_pip=True)
    (image_packages,) = Path(os.environ["LORASYNC_VLLM_PYTHON"]).parents[1].glob("lib/*/site-packages")
    (packages,) = (tmp_path / "image").glob("lib/*/site-packages")
    (packages / "image.pth").write_text(str(image_packages))
    (tmp_path / "code").mkdir()
    for path, content in shipping.code_files(specs.Launch(load_recipe("run5"), "run", "user", "id")).items():
        if isinstance(content, bytes):
            (tmp_path / "code" / Path(path).name).write_bytes(content)

    script = plan(load_recipe("run5"))["jobs"][-1]["command"][-1].replace("/lora/code/LAUNCH", str(tmp_path / "code"))
    check = "import lorasync.launch.jobs.inside, lorasync.proxy.command, lorasync.train.script, kernels, trl, vllm"
    check += "; from lorasync.task.reward import _grader; print(trl.__version__, _grader.equivalent('1/2', '0.5'))"
    env = os.environ | {"PATH": f"{tmp_path}/image/bin:{os.defpath}", "TMPDIR": str(tmp_path), "PYTHONPATH": ""}
    printed = output("bash", "-c", script.partition("exec ")[0] + 'python3 -c "$0"', check, env=env)
    assert printed.splitlines()[-1] == "1.14.2 True"
    assert not [*packages.glob("torch*"), *packages.glob("vllm*")]
