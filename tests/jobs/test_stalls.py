"""A run that has hung is ended, and a slow one is not. test_resume.py has a real rank that hangs."""

import math
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lorakit.errors import RunError
from lorakit.launch import load_recipe, patience
from lorakit.launch.local import LocalRun
from lorakit.launch.processes import Processes
from lorakit.launch.services import Service
from support.commands import alive, wait_for

HOUR = 3600


class Watched:
    """A `Patience` on a clock of its own, which is asked once a second."""

    def __init__(self, monkeypatch, start_s=math.inf, step_s=math.inf, **settings):
        self.now, self._step = 0, 0
        monkeypatch.setattr(patience, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.patience = patience.Patience(load_recipe(**settings), start_s, step_s)

    def lasts(self, seconds=5 * HOUR):
        """How many of these seconds go by with no complaint."""
        for second in range(seconds):
            self.now += 1
            if self.patience.complaint():
                return second
        return seconds

    def steps(self, *durations):
        if not self._step:
            self.patience.started()
        for seconds in durations:
            assert self.lasts(seconds) == seconds
            self._step += 1
            self.patience.stepped({"step": self._step})
        return self


def test_the_limit_follows_the_runs_own_pace(monkeypatch):
    assert Watched(monkeypatch).steps(6, 5, 7).lasts() == 600 + 10 * 7
    assert Watched(monkeypatch).steps(1200, 1200, 9000).lasts(HOUR) == HOUR
    assert Watched(monkeypatch).steps(300, *[5] * 20).lasts() == 600 + 10 * 5  # a slow first step is forgotten
    assert Watched(monkeypatch, step_timeout_s=30).steps(200, 5).lasts() == 30


def test_on_this_machine_a_start_and_a_first_step_take_as_long_as_they_do(monkeypatch):
    run = Watched(monkeypatch)
    assert run.lasts() == run.steps().lasts() == 5 * HOUR
    run = Watched(monkeypatch, step_timeout_s=30)
    assert run.lasts() == 5 * HOUR and run.steps().lasts() == 600


def test_on_jobs_they_have_limits_from_the_plan(monkeypatch):
    on_jobs = {"start_s": 900, "step_s": 6}
    assert Watched(monkeypatch, **on_jobs).lasts() == 900
    assert Watched(monkeypatch, **on_jobs).steps().lasts() == 600 + 10 * 6
    assert Watched(monkeypatch, **on_jobs, step_timeout_s=2000).lasts() == 2000


def test_a_night_of_sleep_counts_as_a_second(monkeypatch):
    run = Watched(monkeypatch, step_timeout_s=30).steps(5)
    run.now += 8 * HOUR
    assert run.lasts() == 30


def test_a_caller_that_looked_away_learns_the_pace_from_the_rows(monkeypatch):
    run = Watched(monkeypatch).steps()
    for step in range(1, 30):
        run.patience.stepped({"step": step, "perf/step_s": 900})
    assert run.lasts() == 600 + 10 * 900


def test_the_last_evaluation_may_take_hours_while_the_trainer_says_so(monkeypatch):
    run = Watched(monkeypatch, steps=2, step_timeout_s=30).steps(5, 5)
    for _ in range(120):
        assert run.lasts(60) == 60
        run.patience.evaluating()
    assert run.lasts() == 600


TRAINER = """
import os, pathlib, signal, sys, time, types
from lorakit import events, stacks
from lorakit.train.script import _wait_for

def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)

events.send_to_launcher()
stacks.offer_stack("0")
pathlib.Path(sys.argv[1]).write_text('{"step": 1}\\n')
events.tell("training", "Training.")
"""


def run_of(tmp_path, monkeypatch, ending, steps):
    monkeypatch.setattr(patience, "GRACE_S", 2)
    command = [sys.executable, "-c", TRAINER + ending, str(tmp_path / "metrics.jsonl")]
    clock, said = patience.Patience(load_recipe(steps=steps, step_timeout_s=0.5)), []
    with Processes(tmp_path / "logs") as processes:
        processes.start(Service("proxy", "proxy", ["sleep", "600"]))
        processes.start(Service("trainer", "trainer", command))
        return list(LocalRun(tmp_path, processes, said.append, patience=clock)), said


@pytest.mark.slow
def test_a_trainer_that_was_stopped_by_a_signal_still_gives_its_stack(tmp_path, monkeypatch):
    with pytest.raises(RunError, match=r"(?s)for a step.*step_timeout_s.*Rank 0, .* in freeze"):
        run_of(tmp_path, monkeypatch, "freeze()", steps=2)
    assert "in freeze" in (tmp_path / "logs/stacks.log").read_text()


@pytest.mark.slow
def test_the_trainer_keeps_saying_that_it_waits_for_an_evaluation(tmp_path, monkeypatch):
    ending = "_wait_for(types.SimpleNamespace(wait=lambda: time.sleep(5)), every_s=0.2)"
    rows, said = run_of(tmp_path, monkeypatch, ending, steps=1)
    assert rows == [{"step": 1}] and "an evaluation is still running" in said[-1]


LAUNCHER = """
import pathlib, sys, time
from lorakit.launch import load_recipe, local, services

def only_sleepers(*plan):
    (replica, *_) = services.local_plan(*plan)
    received = pathlib.Path(replica.env[services.FOLDER_ENV])
    received.mkdir()
    (received / "adapter").touch()
    print(received, flush=True)
    return [services.Service(name, name, ["sleep", "600"]) for name in ("proxy", "trainer")]

local.local_plan, out = only_sleepers, pathlib.Path(sys.argv[1])
with local.start_processes(load_recipe("fresh"), services.Folders(out, out, out), services.Vllm(), print):
    print("started", flush=True)
    time.sleep(600)
"""


def test_a_launcher_that_is_killed_leaves_no_received_adapter(tmp_path):
    with subprocess.Popen([sys.executable, "-c", LAUNCHER, tmp_path], stdout=subprocess.PIPE, text=True) as launcher:
        try:
            received = Path(launcher.stdout.readline().strip())
            assert launcher.stdout.readline() == "started\n" and (received / "adapter").exists()
            children = psutil.Process(launcher.pid).children()
        finally:
            launcher.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(alive, children)), timeout=30)
    assert not received.parent.exists()
