"""The launcher learns what happens from events, whatever the logs hold."""

import json
import sys

import pytest

from lorakit.errors import RunError
from lorakit.launch.local import LocalRun
from lorakit.launch.processes import Processes
from lorakit.launch.services import Service

TRAINER = """
import logging, sys
from lorakit import events
events.send_to_launcher()
log = logging.getLogger("lorakit.anywhere")
"""


def heard(tmp_path, *programs, proxy_events=()):
    said = []
    with Processes(tmp_path / "logs") as processes:
        for rank, program in enumerate(programs):
            processes.start(Service(f"trainer-{rank}", "trainer", [sys.executable, "-c", TRAINER + program]))
        running = LocalRun(tmp_path, processes, said.append)
        with (tmp_path / "sync.jsonl").open("a") as file:
            file.writelines(json.dumps(event) + "\n" for event in proxy_events)
        list(running)
    return said


def test_what_a_reward_prints_is_no_event_and_a_terminals_escapes_stay_text(tmp_path):
    program = r"""
print('lorasync ERROR | no\nERROR no\n{"event": "error", "message": "no"}', file=sys.stderr)
log.warning("The tool said:\n%s", "\x1b[2J\rgone")
"""
    assert heard(tmp_path, program) == ["Warning: The tool said:\n" + r"\x1b[2J\rgone"]


def test_an_error_of_every_rank_is_given_once(tmp_path):
    with pytest.raises(RunError, match=r"^The reward failed\.$"):
        heard(tmp_path, *["log.error('The reward failed.'); sys.exit(1)"] * 2)


def test_the_proxys_warnings_are_passed_on_and_not_an_earlier_attempts(tmp_path):
    (tmp_path / "sync.jsonl").write_text('{"event": "down", "message": "old"}\n')
    events = [{"event": "up"}, {"event": "down", "message": "new"}]
    assert heard(tmp_path, "", proxy_events=events) == ["Warning: new"]


def test_a_folder_that_is_renamed_under_a_live_run_is_named_as_the_cause(tmp_path):
    out = tmp_path / "run"
    with Processes(out / "logs") as processes:
        processes.start(Service("trainer", "trainer", ["sleep", "600"]))
        running = LocalRun(out, processes, print)
        out.rename(tmp_path / "elsewhere")
        (out / "logs").mkdir(parents=True)  # as a process that knows only the path would
        with pytest.raises(RunError, match="was moved or deleted while its run was going on"):
            list(running)
