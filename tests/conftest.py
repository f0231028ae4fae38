import contextlib
import itertools
import json
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import ROOT
from support.commands import Command
from support.rig import Rig
from support.stand_in_hub import StandInHub

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run side by side. The threads of one torch then spin while they wait for each other, and take ten times as long.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Under nohup, commands would inherit an ignored SIGHUP, and could not be hung up on. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For pytest-xdist: tests that share a server go to one worker, and the long ones start first."""
    for item in items:
        if {"server", "shared", "one_browser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=lambda item: not (item.get_closest_marker("slow") and item.path.stem == "test_notebooks"))


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture(scope="session")
def sanity_file():
    """The sanity set is not part of the project. See data/README.md."""
    path = Path(os.environ.get("LORASYNC_SANITY_SET", ROOT.parent / "shared" / "data" / "sanity_1460.jsonl"))
    if not path.is_file():
        pytest.skip("no copy of the sanity set: set LORASYNC_SANITY_SET")
    return path


@pytest.fixture(scope="session")
def sanity_rows(sanity_file):
    return [json.loads(line) for line in sanity_file.read_text().split("\n") if line]


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def lorasync(hub, tmp_path):
    """Starts the command against the stand-in."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            Command(tmp_path / f"log-{next(numbers)}", *arguments, **{"env": hub.env, "cwd": tmp_path} | options)
        )
