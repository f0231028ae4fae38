"""What releases 0.1 and 0.2 offered still works: their import paths, programs, signatures and flags."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from lorasync.moved import MOVED
from support import ROOT
from support.surface import find, flags_of, parameters

RELEASES = [json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/stored/surface-*.json"))]
PROGRAMS = ["proxy", "local.engine", "local.gateway", "local.toy", "train.script"]
PROGRAMS += ["launch.jobs.inside", "launch.jobs.rehearsal", "launch.jobs.watchdog", "launch.jobs.probe"]


def accepts_every_old_call(old, new):
    by_position = [[word.rstrip("=") for word in words if not word.startswith("*")] for words in (old, new)]
    if by_position[1][: len(by_position[0])] != by_position[0]:
        return False
    old_names, new_names = ({word.strip("*=") or word: word.endswith("=") for word in words} for words in (old, new))
    kept = all(name in new_names and new_names[name] >= optional for name, optional in old_names.items())
    return kept and all(optional or name[0] == "*" for name, optional in new_names.items() if name not in old_names)


@pytest.mark.parametrize(
    ("old", "new", "accepted"),
    [
        (["a", "*b="], ["a=", "c=", "*b="], True),
        (["a", "b"], ["b", "a"], False),
        (["a="], ["a"], False),
        (["a"], ["a", "*b"], False),
        (["a", "**"], ["a"], False),
    ],
)
def test_what_counts_as_a_break(old, new, accepted):
    assert accepts_every_old_call(old, new) == accepted


@pytest.mark.parametrize("module", sorted({module for release in RELEASES for module in release["modules"]}))
def test_released_names_keep_their_paths_and_signatures(module):
    for name, old in (pair for release in RELEASES for pair in release["modules"].get(module, {}).items()):
        value = find(module, name)
        assert old is None or accepts_every_old_call(old, parameters(value)), f"{name}{old} is now {parameters(value)}"


@pytest.mark.slow
@pytest.mark.parametrize("command", RELEASES[-1]["flags"])
def test_released_flags_remain(command):
    assert {flag for release in RELEASES for flag in release["flags"].get(command, [])} <= set(flags_of(command))


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_released_programs_run_by_their_old_names(program, tmp_path):
    command = [sys.executable, "-m", f"lorasync.{program}", "--help"]
    assert subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout.startswith("usage")


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_old_path_gives_the_same_module(old, new):
    assert import_module(f"lorasync.{old}") is import_module(f"lorasync.{new}")


def test_old_paths_work_in_every_form_of_import():
    code = (
        "import lorasync.launch; assert lorasync.launch.recipe.Recipe and lorasync.launch.presets.PRESETS;"
        "from lorasync.train import reward; import lorasync.train.data as data;"
        "assert (reward.__name__, data.__spec__.name) == ('lorakit.task.reward', 'lorakit.task.data');"
        "import lorakit.errors; assert lorasync.errors.InputError is lorakit.errors.InputError;"
        "from lorasync.train import background; assert background.__name__ == 'lorasync.background'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
