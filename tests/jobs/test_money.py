"""Each way in which a launch can go wrong ends with no Job running."""

import contextlib
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from lorakit.launch import load_recipe
from lorakit.launch.prepare import prepare
from lorakit.runfolder import read_rows, read_run, write_json
from support import TOY_ON_JOBS
from support.commands import run_arguments, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def ends_with_no_job_running(hub):
    yield
    wait_for(lambda: not hub.running(), timeout=120)
    assert not [process for job in hub.jobs for process in job.processes()]


@pytest.fixture
def launch(hub, lorasync, tmp_path):
    """Trainer and replicas only sleep, unless a test takes them out of `hub.idle`. The watchdog is the real one."""
    hub.idle = {"trainer", "replica"}

    def start(*options, **settings):
        if not (tmp_path / "run").exists():
            prepare(load_recipe(TOY_ON_JOBS, **settings), tmp_path / "run")  # saves each launch a slow import
        return lorasync(*run_arguments(tmp_path / "run", TOY_ON_JOBS, **settings), *options)

    return start


def names(hub):
    return [job.name for job in hub.jobs]


def trainer_script(hub):
    with contextlib.suppress(psutil.Error):
        return [each for each in hub.job("trainer").processes() if "accelerate.commands.launch" in each.cmdline()]


def watchdog_log(hub):
    wait_for(lambda: not hub.running(), timeout=120)
    return hub.job("watchdog").log.read_text()


def test_nothing_starts_without_a_confirmation(hub, launch):
    hub.availability = {"l4x1": "not_available"}
    command = launch()
    assert command.finish() == 2 and "at most $" in command.output and "--yes" in command.output
    before_the_offer = command.output.partition("Start run-")[0]
    assert "l4x1 as not_available" in before_the_offer and "no `doctor` has passed" in before_the_offer
    assert not hub.jobs and not hub.buckets


def test_a_trackers_key_is_asked_for_and_goes_only_to_the_trainer_as_a_secret(hub, lorasync, tmp_path):
    settings = {"trl.report_to": "wandb", "pip_packages": "wandb"}
    arguments = [*run_arguments(tmp_path / "run", TOY_ON_JOBS, **settings), "--yes", "--detach"]
    hub.idle = {"trainer", "replica"}
    without = lorasync(*arguments, env=hub.env | {"WANDB_API_KEY": ""})
    assert without.finish() == 2 and "needs WANDB_API_KEY" in without.output and not hub.jobs
    assert lorasync(*arguments, env=hub.env | {"WANDB_API_KEY": "my-key"}).finish() == 0
    assert [job.request["secrets"].get("WANDB_API_KEY") for job in hub.jobs] == [None, None, "my-key"]
    assert lorasync("stop", "run").finish() == 0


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
    hub.price_factor, hub.clock_speed = 2, 400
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


@pytest.mark.parametrize("stuck", ["replica-0", "trainer"])
def test_a_run_that_finds_no_hardware_with_the_laptop_shut(hub, launch, stuck):
    hub.no_hardware_for.add(stuck)
    assert launch("--yes", "--detach", scheduling_timeout_s=5).finish() == 0
    assert f"Stopping the run: {stuck} found no hardware" in watchdog_log(hub)


def test_a_replica_that_is_queued_for_too_long_is_cancelled_alone(hub, launch, lorasync):
    hub.no_hardware_for.add("replica-1")
    assert launch("--yes", "--detach", replicas=3, scheduling_timeout_s=5).finish() == 0
    wait_for(lambda: "replica-1" not in hub.running())
    assert "Stopping only replica-1" in hub.job("watchdog").log.read_text()

    hub.job("replica-2").stage, requeued = "SCHEDULING", time.monotonic()
    wait_for(lambda: "replica-2" not in hub.running())
    assert time.monotonic() - requeued > 5  # it had the whole allowance again
    assert hub.running() == ["watchdog", "replica-0", "trainer"]
    assert lorasync("stop", "run").finish() == 0


def test_sigterm_leaves_the_run_and_the_printed_commands_work_as_typed(hub, launch, lorasync):
    hub.namespace = "my-org"
    detached = launch("--yes", "--detach", namespace="my-org")
    assert detached.finish() == 0
    following = launch(namespace="my-org")
    following.wait_until(lambda: "Ctrl-C stops its Jobs" in following.output)
    following.process.terminate()
    following.finish()
    assert "The run goes on" in following.output and len(hub.running()) == 3

    status, stop, last_stop = re.findall(r"`lorasync (\w+ .*?)`", detached.output + following.output)
    listing = lorasync(*shlex.split(status), cwd=hub.folder)
    assert listing.finish() == 0 and "RUNNING" in listing.output
    assert stop == last_stop and lorasync(*shlex.split(stop), cwd=hub.folder).finish() == 0 and not hub.running()


def test_a_rate_limit_is_waited_out(hub, launch, lorasync):
    assert launch("--yes", "--detach", poll_s=0.2).finish() == 0
    listing = ("GET", "/api/jobs/tester")
    before, hub.limited_until = hub.requests.count(listing), time.monotonic() + 5
    stop = lorasync("stop", "run", "--namespace", "tester")
    wait_for(lambda: time.monotonic() > hub.limited_until - 0.5)
    assert hub.requests.count(listing) - before <= 3  # one by the command, and the watchdog's last one or two
    assert stop.finish() == 0, stop.output


def test_an_untrained_run_gives_way_to_edits_and_a_trained_one_only_to_other_hardware(hub, launch, tmp_path):
    data = tmp_path / "sums.csv"
    hub.on_submit["watchdog"] = "refuse"  # each launch gets as far as its uploads
    data.write_text("prompt,answer\nWhat is 1+1? Use a box.,2\n")
    assert launch("--yes", dataset=data).finish() == 1
    (hub.run_folder(tmp_path / "run") / "eval.jsonl").write_text('{"step": 0}\n')

    data.write_text("prompt,answer\nWhat is 2+2? Use a box.,4\n")
    assert launch("--yes", dataset=data, steps=7).finish() == 1
    remote = hub.run_folder(tmp_path / "run")
    assert "2+2" in (remote / "problems.jsonl").read_text() and not read_rows(remote / "eval.jsonl")

    (remote / "metrics.jsonl").write_text('{"step": 1}\n')
    write_json(remote / "run.json", read_run(remote) | {"attempts": [{"started": 1}]})
    assert launch("--yes", dataset=data, steps=7, replica_flavor="l40sx1").finish() == 1
    stored = read_run(remote)
    assert (stored["recipe"]["steps"], stored["recipe"]["replica_flavor"]) == (7, "l40sx1") and stored["attempts"]

    data.write_text("prompt,answer\nWhat is 3+3? Use a box.,6\n")
    (tmp_path / "run/metrics.jsonl").unlink()  # only the bucket knows of a step
    refused = launch("--yes", dataset=data, steps=7)
    assert refused.finish() == 2 and "sums.csv" in refused.output, refused.output
    assert "2+2" in (remote / "problems.jsonl").read_text()


def test_a_trainer_killed_outright_with_the_laptop_shut(hub, launch):
    command = launch("--yes")
    command.wait_until(lambda: "no longer needs this machine" in command.output and hub.job("trainer").process)
    command.process.send_signal(signal.SIGHUP)
    command.finish()
    assert len(hub.running()) == 3
    hub.failures = {"/api/jobs/tester": 3, "/cancel": 2}
    hub.job("trainer").kill()
    assert "the trainer has ended (ERROR)" in watchdog_log(hub)


def test_a_failed_trainer_keeps_its_log_and_stops_its_replicas_with_no_watchdog_or_mount(hub, launch, tmp_path):
    hub.idle.remove("trainer")
    assert launch("--yes", "--detach").finish() == 0
    hub.job("watchdog").kill()
    script = wait_for(lambda: trainer_script(hub), every=0.2)[0]
    hub.job("trainer").mount.unlink()
    script.kill()
    wait_for(lambda: not hub.running())
    assert "trainer was ended by signal 9" in hub.job("trainer").log.read_text()
    assert (hub.run_folder(tmp_path / "run") / "logs/trainer.log").exists()


def test_replicas_that_cannot_start_stop_the_trainer(hub, launch):
    hub.idle.remove("replica")
    command = launch("--yes", vllm_args="--no-such-flag")
    assert command.finish() == 1
    assert "The replica-0 Job is ERROR" in command.output and "--no-such-flag" in command.output


def test_a_replica_that_exits_with_0_as_vllm_does_has_its_log_shown(hub, launch):
    hub.idle, hub.skipped = {"trainer"}, {"replica"}
    command = launch("--yes")
    assert command.finish() == 1 and "no replica is left" in command.output
    assert "  | replica-0 had nothing to do" in command.output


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


def test_namesakes_are_told_apart(hub, launch, lorasync, tmp_path):
    first, second = (prepare(load_recipe(TOY_ON_JOBS), tmp_path / name / "seed0") for name in ("rank1", "rank4"))
    for run in (first, second):
        assert lorasync(*run_arguments(run.path, TOY_ON_JOBS), "--yes", "--detach").finish() == 0
    by_name = lorasync("stop", "seed0")
    assert by_name.finish() == 2 and first.id in by_name.output and len(hub.running()) == 6
    assert lorasync("stop", first.path).finish() == 0 and len(hub.running()) == 3
    assert lorasync("stop", second.id).finish() == 0
