import contextlib
import itertools
import json
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lorakit.launch import load_recipe, replicas
from lorakit.launch.services import TOKEN_ENV
from support import ROOT
from support.commands import Command
from support.rig import Rig
from support.stand_in_hub import StandInHub
from support.wheel import Wheel

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run side by side. The threads of one torch then spin while they wait for each other, and take ten times as long.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Under nohup, commands would inherit an ignored SIGHUP, and could not be hung up on. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


# The slow tests start in this order. Those that mostly wait come first, while CI's vLLM tests use the cores.
# Then come the longest, so that no core waits for a long one at the end.
SLOW_ORDER = ("tests/jobs/test_money", "tests/by_hand/test_launch")
SLOW_ORDER += ("tests/test_notebooks", "tests/launch/test_local", "tests/real_vllm", "tests/jobs", "tests/train")


def server_of(item):
    """A name for the server that this test shares with others, if it does."""
    fixtures = set(item.fixturenames)
    if "vllm_fleet" in fixtures or ("server" in fixtures and item.get_closest_marker("vllm")):
        return "vllm_fleet"
    if "shared_replica" in fixtures:
        return "shared_replica"
    return item.path.stem if fixtures & {"server", "shared", "one_browser"} else None


def place_in_line(item):
    is_long = item.get_closest_marker("slow") or item.get_closest_marker("vllm")
    places = [place for place, start in enumerate(SLOW_ORDER) if is_long and item.nodeid.startswith(start)]
    return min(places, default=len(SLOW_ORDER))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For pytest-xdist, which gives each group to one worker, and starts the groups first."""
    for item in items:
        if server := server_of(item):
            item.add_marker(pytest.mark.xdist_group(server))
    items.sort(key=place_in_line)


@pytest.fixture(scope="session")
def shared_bucket(tmp_path_factory):
    return tmp_path_factory.mktemp("bucket")


@pytest.fixture(scope="session")
def shared_replica(shared_bucket):
    """The recipe keys for a toy replica that serves one run after another, which saves each its start-up.

    It sees `shared_bucket` a second late, and no other folder. A run elsewhere needs transport="direct".
    """
    recipe = load_recipe(replicas=1, transport="direct", bucket_lag_s=1, eval_dataset="toy")  # with a slot for that
    with replicas(recipe, shared_bucket) as started:
        yield {"replica_urls": ",".join(started.gateways), "replica_token_env": TOKEN_ENV}


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return Wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    """It ends before `monkeypatch`, or it would put back the variables that a test had set."""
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
