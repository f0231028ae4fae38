"""The fake replica lives in tests/lib, so that it can go along with a copy of `lib`."""

from harness.files import write_adapter
from harness.replica import FakeReplica, on_a_thread

__all__ = ["FakeReplica", "on_a_thread", "write_adapter"]
