"""Each way in which a launch can go wrong ends with no Job running."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from lorasync.launch import load_recipe
from lorasync.launch.prepare import prepare
from support import TOY_ON_JOBS
from support.commands import run_arguments, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def ends_with_no_job_running(hub):
    yield
    wait_for(lambda: not hub.running(), timeout=120)
    assert not [process for job in hub.jobs for process in job.processes()]


@pytest.fixture
def launch(lorasync, tmp_path):
    def start(*options, **settings):
        settings = {"steps": 10_000} | settings  # so that it cannot simply finish
        prepare(load_recipe(TOY_ON_JOBS, **settings), tmp_path / "run")  # saves each launch a slow import
        return lorasync(*run_arguments(tmp_path / "run", TOY_ON_JOBS, **settings), *options)

    return start


def names(hub):
    return [job.name for job in hub.jobs]


def watchdog_log(hub):
    wait_for(lambda: not hub.running(), timeout=120)
    return hub.job("watchdog").log.read_text()


def test_nothing_starts_without_a_confirmation(hub, launch):
    command = launch()
    assert command.finish() == 2 and "at most $" in command.output and "--yes" in command.output
    assert not hub.jobs and not hub.buckets


@pytest.mark.parametrize(("answer", "jobs"), [("\n", []), ("y\n", ["watchdog"])])
def test_a_terminal_is_asked(hub, tmp_path, answer, jobs):
    hub.on_submit["replica-0"] = "refuse"
    prepare(load_recipe(TOY_ON_JOBS), tmp_path / "run")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode())
    command = [sys.executable, "-m", "lorasync", *map(str, run_arguments(tmp_path / "run", TOY_ON_JOBS))]
    assert "[y/N]" in subprocess.run(command, stdin=terminal, env=hub.env, capture_output=True, text=True).stdout
    assert names(hub) == jobs


def test_the_cap_sets_every_timeout_at_todays_prices_and_ends_the_run(hub, launch):
    hub.price_factor, hub.clock_speed = 2, 100
    command = launch("--yes", max_cost_usd=1)
    assert command.finish() == 1 and "Job timeout" in command.output, command.output
    prices = {"watchdog": 0.02, "replica-0": 1.61, "trainer": 1.6}
    assert 0.85 < sum(prices[job.name] * (job.request["timeoutSeconds"] + 60) / 3600 for job in hub.jobs) <= 1


def test_a_refused_job_stops_those_before_it(hub, launch):
    hub.on_submit["trainer"] = "refuse"
    command = launch("--yes")
    assert command.finish() == 1 and "credit is used up" in command.output
    assert hub.job("replica-0").stage == "CANCELED"


def test_no_gpu_is_requested_unless_the_watchdog_runs(hub, launch):
    hub.no_hardware_for.add("watchdog")
    assert launch("--yes", scheduling_timeout_s=5).finish() == 1
    assert names(hub) == ["watchdog"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_launch_that_is_interrupted_halfway(hub, launch, how):
    hub.on_submit["replica-0"] = "hang"
    command = launch("--yes")
    command.wait_until(lambda: hub.job("replica-0"))
    command.process.send_signal(how)
    command.finish()
    assert "never finished" in watchdog_log(hub) and hub.job("replica-0").stage == "CANCELED"


def test_ctrl_c_while_following_stops_the_run_even_if_the_hub_is_flaky(hub, launch):
    command = launch("--yes")
    command.wait_until(lambda: hub.job("trainer") and hub.job("trainer").stage == "RUNNING")
    hub.failures = {hub.job("trainer").id: 8}
    command.wait_until(lambda: "cannot be reached" in command.output)
    assert len(hub.running()) == 3
    hub.failures = {"/cancel": 2}
    command.process.send_signal(signal.SIGINT)
    assert command.finish() == 130 and not hub.running()


@pytest.mark.parametrize("stuck", ["replica-1", "trainer"])
def test_a_job_stuck_in_scheduling_with_the_laptop_shut(hub, launch, stuck):
    hub.no_hardware_for.add(stuck)
    assert launch("--yes", "--detach", replicas=2, scheduling_timeout_s=8).finish() == 0
    assert f"{stuck} found no hardware" in watchdog_log(hub)


def test_a_trainer_killed_outright_with_the_laptop_shut(hub, launch):
    command = launch("--yes")
    command.wait_until(lambda: "no longer needs this machine" in command.output and hub.job("trainer").process)
    command.process.send_signal(signal.SIGHUP)
    command.finish()
    assert len(hub.running()) == 3
    hub.failures = {"/api/jobs/tester": 3, "/cancel": 2}
    hub.job("trainer").kill()
    assert "the trainer has ended (ERROR)" in watchdog_log(hub)


def test_a_trainer_that_fails_stops_its_replicas_even_without_the_watchdog(hub, launch):
    assert launch("--yes", "--detach", target_modules="nothing").finish() == 0
    hub.job("watchdog").kill()
    wait_for(lambda: not hub.running())
    assert "trainer exited with code 1" in hub.job("trainer").log.read_text()
    assert "nothing" in (hub.bucket_folder() / "runs/run/logs/trainer.log").read_text()


def test_replicas_that_cannot_start_stop_the_trainer(hub, launch):
    command = launch("--yes", vllm_args="--no-such-flag")
    assert command.finish() == 1
    assert "replica-0 failed" in command.output and "--no-such-flag" in command.output


def test_a_lost_reply_does_not_start_a_job_twice_and_stop_works_from_anywhere(hub, launch, lorasync):
    hub.on_submit = dict.fromkeys(["watchdog", "replica-0", "trainer"], "lose_reply")
    assert launch("--yes", "--detach").finish() == 0
    assert names(hub) == ["watchdog", "replica-0", "trainer"]
    assert lorasync("stop", "runn").finish() == 2 and len(hub.running()) == 3
    assert lorasync("stop", "run", cwd=hub.folder).finish() == 0 and not hub.running()


def test_a_job_that_appears_after_the_launch_gave_up(hub, launch):
    hub.on_submit["trainer"] = "late"
    command = launch("--yes", poll_s=1)
    assert command.finish() == 1 and "was not sent again" in command.output
    hub.start_late_job()
    wait_for(lambda: hub.job("trainer"))
    assert hub.requests.count(("POST", "/api/jobs/tester")) == 3
