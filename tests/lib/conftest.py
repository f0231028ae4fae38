"""These tests need only `lib`, pytest, pytest-asyncio and hypothesis. For a copy, see harness/__init__.py."""

import pytest
from hypothesis import HealthCheck, settings

from harness.rig import Rig

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    """It ends before `monkeypatch`, or it would put back the variables that a test had set."""
    async with Rig(tmp_path) as rig:
        yield rig
