"""A service never outlives its launcher, wherever an interrupt falls."""

import signal
import subprocess
import sys

import pytest

from lorakit.launch.processes import Processes
from lorakit.launch.services import Service


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_while_a_service_starts_leaves_nothing_running(signum, tmp_path, monkeypatch, request):
    before = signal.signal(signum, signal.default_int_handler)  # as the command sets them
    request.addfinalizer(lambda: signal.signal(signum, before))
    started = []

    class Interrupted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)
            request.addfinalizer(self.kill)
            signal.raise_signal(signum)

    with pytest.raises(KeyboardInterrupt), Processes(tmp_path) as processes:
        monkeypatch.setattr(subprocess, "Popen", Interrupted)
        processes.start(Service("sleeper", "replica", [sys.executable, "-c", "import time; time.sleep(600)"]))
    assert [process.poll() for process in started] == [-signal.SIGKILL]
    assert signal.getsignal(signum) is signal.default_int_handler
