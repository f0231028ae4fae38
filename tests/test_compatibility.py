"""What release 0.1 offered still works: its import paths, signatures and flags."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from lorasync.moved import MOVED
from support import ROOT
from support.surface import find, flags_of, parameters

RELEASED = json.loads((ROOT / "tests/stored/surface-0.1.json").read_text())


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


@pytest.mark.parametrize("module", RELEASED["modules"])
def test_released_names_keep_their_paths_and_signatures(module):
    for name, old in RELEASED["modules"][module].items():
        value = find(module, name)
        assert old is None or accepts_every_old_call(old, parameters(value)), f"{name}{old} is now {parameters(value)}"


@pytest.mark.slow
@pytest.mark.parametrize("command", RELEASED["flags"])
def test_released_flags_remain(command):
    assert set(RELEASED["flags"][command]) <= set(flags_of(command))


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_old_path_gives_the_same_module(old, new):
    assert import_module(f"lorasync.{old}") is import_module(f"lorasync.{new}")


def test_old_paths_work_in_every_form_of_import():
    code = (
        "import lorasync.launch; assert lorasync.launch.recipe.Recipe and lorasync.launch.presets.PRESETS;"
        "from lorasync.train import reward; import lorasync.train.data as data;"
        "assert (reward.__name__, data.__spec__.name) == ('lorasync.task.reward', 'lorasync.task.data')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
