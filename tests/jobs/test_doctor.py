"""`doctor` passes what would start, and names the cause of what would not. tests/real_vllm has its two image checks."""

import subprocess
import sys

import pytest

from lorakit.launch import load_recipe
from lorakit.launch.prepare import prepare
from lorakit.local.gateway import Fault
from support import TOY_ON_JOBS
from support.commands import run_arguments

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def ends_with_no_job_running(hub):
    yield
    assert not hub.running()


def files(hub):
    return [file.parent.name for file in hub.bucket_folder().rglob("*") if file.is_file()]


SLOW = {"max_tokens": 1000, "context": 1100}  # a rollout then takes 4 s (modelled)


def options(**settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def test_doctor_rehearses_the_recipe_and_run_knows_for_which_pins_and_how_long_a_request(hub, lorasync, tmp_path):
    hub.gateway_limit_s = 2  # less than the probe tries, and more than this recipe needs
    doctor = lorasync("doctor", TOY_ON_JOBS, "--yes")
    assert doctor.finish() == 0 and "Warning" not in doctor.output, doctor.output
    checks = [
        "stay silent for 2 s",
        "replaced by rename",
        "transport=bucket: a mount delay of",
        "transport=direct: 4.6 MB pass the gateway in",
        "code",
        "install",
        "imports",
        "tokenizer",
        "problems",
        "reward",
        "flash-attn3 loads as far as the GPU's driver",
    ]
    passed = [line for line in doctor.output.splitlines() if line.startswith("ok  ")]
    assert [check for check in checks if not any(check in line for line in passed)] == []
    assert hub.job("rehearsal").request["dockerImage"] == "vllm/vllm-openai:v0.27.1"
    assert {job.request["flavor"] for job in hub.jobs} == {"cpu-basic"} and files(hub) == ["doctor"]
    hourly = {"rehearsal": 0.01, "reader": 0.02, "writer": 0.01}
    worst = sum(hourly[job.name] * (job.request["timeoutSeconds"] + 60) / 3600 for job in hub.jobs)
    assert 0.01 < worst <= 0.02 and "at most $0.02" in doctor.output

    unchecked = "no `doctor` has passed"
    cases = [({}, None), ({"pip_packages": "six"}, unchecked), ({"attention": "sdpa"}, unchecked)]
    for settings, warning in [*cases, (SLOW, "the gateway cut a request after 2 s")]:
        prepare(load_recipe(TOY_ON_JOBS, **settings), tmp_path / "run")
        offer = lorasync(*run_arguments("run", TOY_ON_JOBS, **settings))
        assert offer.finish() == 2, offer.output
        assert f"Warning: {warning}" in offer.output if warning else "Warning" not in offer.output


def test_every_check_is_judged_whichever_fail(hub, lorasync, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/my_rules.py").write_text("WORTH = 1.0")  # only this machine has it
    (tmp_path / "score.py").write_text(
        "import importlib\n"
        "def worth(completions, **_):\n"
        "    return [importlib.import_module('my_rules').WORTH for _ in completions]"
    )
    hub.gateway_limit_s, hub.gateway_faults = 1, [Fault("status", "/lorasync", status=413)]
    settings = options(reward="score.py:worth", transport="direct", **SLOW)
    doctor = lorasync("doctor", TOY_ON_JOBS, *settings, "--yes", env=hub.env | {"PYTHONPATH": tmp_path / "private"})
    assert doctor.finish() == 1 and not files(hub), doctor.output
    passed, hold, direct, reward = doctor.output.split("This check failed: ")
    assert "a Job can cancel another" in passed and "TRL accepts the settings" in passed
    assert "stay silent for 1 s, and the slowest rollout takes about 4" in hold and "status 504" in hold
    assert direct.startswith("transport=direct") and "status 413" in direct
    assert "calling the reward" in reward and "No module named 'my_rules'" in reward


def test_a_probe_that_cannot_start_does_not_cost_the_rehearsal(hub, lorasync):
    hub.skipped, hub.on_submit = {"rehearsal"}, {"reader": "refuse"}
    doctor = lorasync("doctor", TOY_ON_JOBS, "--yes")
    assert doctor.finish() == 1 and "failed: the probe" in doctor.output and "credit is used up" in doctor.output
    assert hub.job("rehearsal").stage == "COMPLETED"


def test_the_kernel_is_loaded_at_its_revision_and_only_a_missing_driver_is_excused(hub):
    program = """
from lorakit.launch.rehearsal import InputError, _load_kernel
for revision in ("@v1", "", "@v3", "@v9"):
    try:
        _load_kernel("kernels-community/flash-attn3" + revision)
    except InputError as error:
        print("refused:", error)
"""
    output = subprocess.run([sys.executable, "-c", program], env=hub.env, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    whole, no_driver, other_library, unknown = output.stdout.split("checking: ")[1:]
    assert whole.endswith("flash-attn3@v1 loads\n") and no_driver.endswith("as far as the GPU's driver\n")
    assert "refused" in other_library and "libcudart.so.12" in other_library
    assert "refused" in unknown and "Revision Not Found" in unknown


@pytest.mark.parametrize(
    "problem", ["Run `hf auth login` again", "need a login", "read-only", "public", "confirmation"]
)
def test_doctor_names_what_is_wrong_before_any_job(hub, lorasync, problem):
    hub.role = "read" if problem == "read-only" else "write"
    hub.buckets = {"tester/lorasync": False} if problem == "public" else {}
    token = {"Run `hf auth login` again": "expired", "need a login": ""}.get(problem, hub.token)
    doctor = lorasync("doctor", *([] if problem == "confirmation" else ["--yes"]), env=hub.env | {"HF_TOKEN": token})
    assert doctor.finish() == 2 and problem in doctor.output, doctor.output
    assert not hub.jobs
