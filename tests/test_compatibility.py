"""What releases 0.1 and 0.2 offered still works: their import paths, programs, signatures and flags."""

import json
import os
import subprocess
import sys
from importlib import import_module

import pytest

from lorasync.moved import MOVED
from support import ROOT
from support.surface import find, flags_of, parameters

RELEASES = [json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/stored/surface-*.json"))]
MODULES = sorted({module for release in RELEASES for module in release["modules"]})
PROGRAMS = ["proxy", "local.engine", "local.gateway", "local.toy", "local.toy.products", "train.script"]
PROGRAMS += ["launch.jobs.inside", "launch.jobs.rehearsal", "launch.jobs.watchdog", "launch.jobs.probe"]
# BoxedReward(48, 258), as release 0.2 pickled it.
PICKLED_REWARD = (
    b"ccopy_reg\n_reconstructor\np0\n(clorasync.task.reward\nBoxedReward\np1\nc__builtin__\nobject\np2\nNtp3\nRp4\n"
    b"(dp5\nVmax_tokens\np6\nI48\nsVeos_token_id\np7\nI258\nsb."
)
IMPORT_AND_UNPICKLE = r"""
import importlib, pickle
rewards = [pickle.loads(stored) for stored in {pickles}]
for module in {modules}:
    print(importlib.import_module(module).__file__)
for reward in rewards:
    print(reward([[dict(content=r"\boxed{{7}}")]], [[258]], ["7"]))
"""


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


@pytest.mark.parametrize("module", MODULES)
def test_released_names_keep_their_paths_and_signatures(module):
    for name, old in (pair for release in RELEASES for pair in release["modules"].get(module, {}).items()):
        value = find(module, name)
        assert old is None or accepts_every_old_call(old, parameters(value)), f"{name}{old} is now {parameters(value)}"


@pytest.mark.slow
@pytest.mark.parametrize("command", RELEASES[-1]["flags"])
def test_released_flags_remain(command):
    assert {flag for release in RELEASES for flag in release["flags"].get(command, [])} <= set(flags_of(command))


@pytest.fixture
def python(wheel, tmp_path):
    """Runs Python on the installed wheel, outside the checkout."""
    options = {"capture_output": True, "text": True, "env": os.environ | wheel.env, "cwd": tmp_path}
    return lambda *arguments, stdin="": subprocess.run([sys.executable, *arguments], input=stdin, **options)


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_released_programs_run_by_their_old_names(program, python):
    """launch/test_loud_failures.py also trains with `python -m lorasync.train.script`."""
    done = python("-m", f"lorasync.{program}", "--help")
    assert done.returncode == 0 and done.stdout.startswith("usage"), done.stderr


@pytest.mark.slow
def test_so_do_those_that_have_no_help(python):
    assert python("-m", "lorasync", "--version").stdout.startswith("lorasync ")
    assert python("-m", "lorasync.launch.reaper").returncode == 0
    for grader in ("lorasync.train.grader", "lorasync.task.grader"):
        assert python("-m", grader, "60", stdin='["1/4", "0.25"]').stdout.split() == ["ready", "true"]
    assert "'absent.json'" in python("-m", "lorasync.task.trial", "absent.json").stderr
    assert "No module named 'vllm'" in python("-m", "lorasync.launch.jobs.vllm_parser").stderr


@pytest.mark.slow
def test_released_paths_and_pickles_lead_into_the_wheel(python, wheel):
    pickles = [PICKLED_REWARD, PICKLED_REWARD.replace(b"lorasync.task.", b"lorasync.train.")]  # as release 0.1 had it
    done = python("-c", IMPORT_AND_UNPICKLE.format(modules=MODULES, pickles=pickles))
    assert done.returncode == 0, done.stderr
    *files, first, second = done.stdout.splitlines()
    assert len(files) == len(MODULES) and all(file.startswith(str(wheel.site)) for file in files)
    assert first == second == "[1.0]"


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
