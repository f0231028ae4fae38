"""However a run ends, the launcher says why and leaves no process. The trainer and the engines only sleep here."""

import signal
import sys
from urllib.request import urlopen

import psutil
import pytest

from lorakit.errors import InputError, Stopped
from lorakit.launch import load_recipe, run, services, status, stop
from lorakit.launch.prepare import prepare
from support import sleepers
from support.commands import Command, run_arguments
from support.fake_replica import FakeReplica, on_a_thread

pytestmark = pytest.mark.slow


@pytest.fixture
def out(tmp_path):
    prepare(load_recipe(), tmp_path / "run")  # here, so that the launcher need not import torch
    return tmp_path / "run"


@pytest.fixture
def command(tmp_path, out):
    """`lorasync run laptop`, after its first step."""
    with Command(tmp_path / "log", *run_arguments(out), program=sleepers.LAUNCHER) as command:
        command.wait_until(lambda: "step  1/" in command.output)
        command.wait_until(lambda: "Proxy for 2 replicas" in (out / "logs/proxy.log").read_text())
        yield command


def test_ctrl_c_ends_it_quietly(command):
    command.process.send_signal(signal.SIGINT)
    assert command.finish() == 130 and "Traceback" not in command.output


def test_a_killed_launcher_takes_its_processes_along(command):
    command.process.kill()
    assert command.finish() == -signal.SIGKILL


def test_a_killed_proxy_ends_it_with_the_proxys_log(command):
    command.find("lorasync.proxy").kill()
    assert command.finish() == 1
    assert "proxy was ended by signal 9" in command.output and "Proxy for 2 replicas" in command.output


def test_it_goes_on_without_one_replica_but_not_without_both(command):
    command.find("local.engine", "--seed 1 ").kill()
    command.wait_until(lambda: "Training goes on with the other replicas" in command.output)
    assert "replica-1 was ended by signal 9" in command.output
    command.find("local.engine", "--seed 0 ").kill()
    assert command.finish() == 1 and "error: replica-0 was ended by signal 9" in command.output


def test_another_process_can_see_and_stop_a_run_but_not_use_its_folder(command, out):
    assert status(out)[0]["stage"] == "RUNNING"
    with pytest.raises(InputError, match="Another run is using"):
        run(load_recipe(), out)
    assert stop(out) == 1 and command.finish() == 130
    assert status(out)[0]["stage"] == "STOPPED"


def test_stop_ends_a_run_of_this_very_process_and_nothing_else(out, monkeypatch):
    monkeypatch.setattr(services, "module", sleepers.module)
    with pytest.raises(Stopped):
        run(load_recipe(), out, on_step=lambda _: stop(out))
    assert stop(out) == 0


@pytest.mark.parametrize("nohup", [False, True])
def test_a_hangup_ends_the_proxy_unless_nohup_started_it(tmp_path, nohup):
    program = ["nohup"] * nohup + [sys.executable, "-m", "lorasync"]
    with (
        on_a_thread(FakeReplica()) as replica,
        Command(tmp_path / "log", "proxy", "--port", 0, "--replica", replica.url, program=program) as command,
    ):
        command.wait_until(lambda: "Proxy for" in command.output)
        url = command.output.partition("replicas on ")[2].split()[0]
        assert urlopen(f"{url}/stats").status == 200  # by now it has set its handlers
        command.process.send_signal(signal.SIGHUP)
        if nohup:
            with pytest.raises(psutil.TimeoutExpired):
                command.process.wait(timeout=1)
            command.process.terminate()
        assert command.finish() == 0
