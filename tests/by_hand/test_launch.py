"""launch.py, with the real Hub client, against the stand-in. However it ends, no Job is left running."""

import json
import shlex
import signal

import psutil
import pytest

from lorakit.local import toy
from support import ROOT
from support.by_hand import PlainHub, history

pytestmark = pytest.mark.slow
JOBS = ["replica-0", "replica-1", "trainer"]


@pytest.fixture
def hub(tmp_path):
    with PlainHub(tmp_path / "hub") as hub:
        hub.idle = {"replica", "trainer"}
        yield hub


def stages(hub):
    return {job.name: job.stage for job in hub.jobs}


def until_all_run(launch, hub):
    launch.wait_until(lambda: stages(hub) == dict.fromkeys(JOBS, "RUNNING"))


def test_the_three_files_train_on_data_of_the_published_shape(hub, tmp_path):
    """One prompt is too long for a replica, and would end the run."""
    rows = [json.loads(line) for line in toy.TRAIN.read_text().splitlines()[:3]]
    rows.append({"prompt": [{"role": "user", "content": "1" * 4000}], "answer": "1"})
    rows = [{"prompt": row["prompt"], "reward_model": {"ground_truth": row["answer"]}} for row in rows]
    data = tmp_path / "my data"
    data.mkdir()
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    hub.idle = set()
    with hub.launch("--use_cpu", "--data", data, "--max_steps", 6) as launch:
        assert launch.finish() == 0, launch.output + hub.job("trainer").log.read_text()
    assert stages(hub) == {"replica-0": "CANCELED", "replica-1": "CANCELED", "trainer": "COMPLETED"}
    steps = history(hub.run_folder(), 6)
    assert steps[0]["kl"] < 1e-5 and 0 < steps[0]["reward"] < 1
    assert max(row["completions/mean_length"] for row in steps if "completions/mean_length" in row) < 48
    assert hub.token not in launch.output + hub.job("trainer").log.read_text()


def test_success_cancels_the_replicas_and_nobody_elses_jobs(hub):
    with hub.launch() as launch:
        until_all_run(launch, hub)
        hub.job("replica-1").request["labels"]["run"] = "another"
        hub.job("trainer").stage = "COMPLETED"
        assert launch.finish() == 0, launch.output
    assert stages(hub) == {"replica-0": "CANCELED", "replica-1": "RUNNING", "trainer": "COMPLETED"}


def test_each_job_has_timeouts_and_a_secret_token_and_a_failed_trainer_ends_the_rest(hub):
    with hub.launch("--run_name", "a; touch b", minutes=7) as launch:
        until_all_run(launch, hub)
        hub.job("trainer").kill()
        assert launch.finish() == 1 and "ended as ERROR" in launch.output
    assert stages(hub) == {"replica-0": "CANCELED", "replica-1": "CANCELED", "trainer": "ERROR"}
    for job in hub.jobs:
        assert (job.request["timeoutSeconds"], job.request["schedulingTimeoutSeconds"]) == (420, 900)
        assert job.request.pop("secrets") == {"HF_TOKEN": hub.token} and hub.token not in json.dumps(job.request)
    assert [bool(job.request["volumes"][0].get("readOnly")) for job in hub.jobs] == [True, True, False]
    assert hub.buckets == {"me/by-hand": True}  # private
    words = shlex.split(hub.job("trainer").request["command"][-1])
    assert words[-2:] == ["--run_name", "a; touch b"]
    kits = (ROOT / "notebooks/lorakit/launch/jobs/requirements.txt").read_text().split()
    assert {word for word in words if "==" in word} <= set(kits) and "trl==1.14.2" in words


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_cancels_every_job_and_a_second_one_does_not_stop_that(hub, number):
    hub.failures["/cancel"] = 1
    with hub.launch() as launch:
        until_all_run(launch, hub)
        launch.process.send_signal(number)
        launch.wait_until(lambda: not hub.failures["/cancel"])
        launch.process.send_signal(number)
        assert launch.finish() != 0
    assert stages(hub) == dict.fromkeys(JOBS, "CANCELED")


def test_under_nohup_a_hangup_leaves_the_jobs_running(hub):
    with hub.launch(nohup=True) as launch:
        until_all_run(launch, hub)
        launch.process.send_signal(signal.SIGHUP)
        with pytest.raises(psutil.TimeoutExpired):
            launch.process.wait(timeout=2)
        assert stages(hub) == dict.fromkeys(JOBS, "RUNNING")
        launch.process.terminate()
        assert launch.finish() != 0
    assert stages(hub) == dict.fromkeys(JOBS, "CANCELED")


@pytest.mark.parametrize(("trouble", "made"), [("refuse", 1), ("lose_reply", 2)])
def test_a_failure_half_way_through_submitting_cancels_what_was_made(hub, trouble, made):
    hub.on_submit["replica-1"] = trouble
    with hub.launch() as launch:
        assert launch.finish() == 1
    assert stages(hub) == dict.fromkeys(JOBS[:made], "CANCELED")


def test_it_shows_the_price_and_starts_nothing_unasked(hub):
    with hub.launch(minutes=120, yes=False) as launch:
        assert launch.finish() == 1 and "up to 30.00 dollars" in launch.output and "130 minutes" in launch.output
    assert not hub.jobs and not hub.buckets


def test_a_public_bucket_is_refused_before_any_upload(hub):
    hub.buckets["me/by-hand"] = False
    with hub.launch() as launch:
        assert launch.finish() == 1 and "is public" in launch.output
    assert not hub.jobs and not list(hub.bucket_folder("me/by-hand").glob("*"))


def test_a_wrong_token_ends_it_at_once_with_nothing_to_cancel(hub):
    hub.env["HF_TOKEN"] = "hf_wrong"
    with hub.launch() as launch:
        assert launch.finish() == 1 and "401" in launch.output and "billed" not in launch.output
    assert not [path for _, path in hub.requests if path.startswith("/api/jobs")]


def test_ctrl_c_while_a_submission_hangs_cancels_that_job_too(hub):
    hub.on_submit["replica-1"] = "hang"
    with hub.launch() as launch:
        launch.wait_until(lambda: hub.job("replica-1"))
        launch.process.send_signal(signal.SIGINT)
        assert launch.finish() != 0
    assert stages(hub) == dict.fromkeys(JOBS[:2], "CANCELED")


def test_a_replica_that_never_starts_is_named_and_no_trainer_is_paid_for(hub):
    hub.no_hardware_for = {"replica-1"}
    with hub.launch() as launch:
        launch.wait_until(lambda: hub.job("replica-1")).cancelled = True
        assert launch.finish() == 1 and "replica-1 did not start" in launch.output
    assert stages(hub) == dict.fromkeys(JOBS[:2], "CANCELED")
