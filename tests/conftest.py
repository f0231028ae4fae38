import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import ROOT
from support.rig import Rig

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
