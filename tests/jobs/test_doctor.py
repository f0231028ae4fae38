"""`doctor` passes what would start, and names the cause of what would not. tests/real_vllm has its two image checks."""

import os

import pytest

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


def test_doctor_rehearses_the_recipe_and_run_knows_for_which_pins(hub, lorasync):
    doctor = lorasync("doctor", TOY_ON_JOBS, "--yes")
    assert doctor.finish() == 0, doctor.output
    checks = [
        "stay silent",
        "replaced by rename",
        "transport=bucket: a mount delay of",
        "transport=direct: 4.6 MB pass the gateway in",
        "code",
        "install",
        "imports",
        "tokenizer",
        "problems",
        "reward",
        "version-2",
    ]
    passed = [line for line in doctor.output.splitlines() if line.startswith("ok  ")]
    assert [check for check in checks if not any(check in line for line in passed)] == []
    assert hub.job("rehearsal").request["dockerImage"] == "vllm/vllm-openai:v0.27.1"
    assert {job.request["flavor"] for job in hub.jobs} == {"cpu-basic"} and files(hub) == ["doctor"]
    hourly = {"rehearsal": 0.01, "reader": 0.02, "writer": 0.01}
    worst = sum(hourly[job.name] * (job.request["timeoutSeconds"] + 60) / 3600 for job in hub.jobs)
    assert 0.01 < worst <= 0.02 and "at most $0.02" in doctor.output

    for settings, warned in [({}, False), ({"pip_packages": "six"}, True)]:
        offer = lorasync(*run_arguments("run", TOY_ON_JOBS, **settings))
        assert offer.finish() == 2 and ("no `doctor` has passed" in offer.output) == warned, offer.output


def test_a_reward_whose_import_only_this_machine_has(hub, lorasync, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/my_rules.py").write_text("WORTH = 1.0")
    (tmp_path / "score.py").write_text(
        "import importlib\n"
        "def worth(completions, **_):\n"
        "    return [importlib.import_module('my_rules').WORTH for _ in completions]"
    )
    hub.gateway_faults = [Fault("status", "/lorasync", status=413)]  # only a warning, for a recipe on the bucket
    here = hub.env | {"PYTHONPATH": f"{hub.env['PYTHONPATH']}{os.pathsep}{tmp_path / 'private'}"}
    doctor = lorasync("doctor", TOY_ON_JOBS, "--set", "reward=score.py:worth", "--yes", env=here)
    assert doctor.finish() == 1, doctor.output
    failure = doctor.output.partition("This check failed: ")[2]
    assert "calling the reward" in failure and "No module named 'my_rules'" in failure and not files(hub)
    assert "Warning: transport=direct would not work here. A piece got status 413" in doctor.output


def test_a_gateway_that_refuses_the_pieces_of_a_direct_delivery(hub, lorasync):
    hub.gateway_faults, hub.idle = [Fault("status", "/lorasync", status=413)], {"rehearsal"}
    doctor = lorasync("doctor", TOY_ON_JOBS, "--set", "transport=direct", "--yes")
    assert doctor.finish() == 1, doctor.output
    failure = doctor.output.partition("This check failed: ")[2]
    assert failure.startswith("transport=direct") and "status 413" in failure and not files(hub)


def test_a_gateway_that_cuts_long_requests(hub, lorasync):
    hub.gateway_limit_s, hub.idle = 1, {"rehearsal"}
    doctor = lorasync("doctor", TOY_ON_JOBS, "--yes")
    assert doctor.finish() == 1, doctor.output
    failure = doctor.output.partition("This check failed: ")[2]
    assert "stay silent for 2 s" in failure and "status 504" in failure and not files(hub)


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
