"""An interrupt never leaves a module half imported, and is never lost."""

import importlib
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorakit.imports import whole_imports

INTERRUPTED = "import signal, time\nsignal.raise_signal(signal.SIGINT)\ntime.sleep({})\nwhole = True\n"


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield (tmp_path / "slow_module.py").write_text
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    sys.modules.pop("slow_module", None)


@pytest.mark.parametrize("import_s", [0, 0.3])
@pytest.mark.parametrize("work_s", [0, 600])
def test_the_interrupt_comes_once_the_import_is_whole(write_module, import_s, work_s):
    write_module(INTERRUPTED.format(import_s))
    with pytest.raises(KeyboardInterrupt), whole_imports():
        importlib.import_module("slow_module")
        time.sleep(work_s)
    assert sys.modules["slow_module"].whole
    time.sleep(0.2)  # no second interrupt follows


def test_a_program_that_runs_as_an_import_can_still_be_interrupted(write_module):
    write_module(
        "import signal\nfrom lorakit.imports import whole_imports\n"
        "with whole_imports():\n    signal.raise_signal(signal.SIGINT)\n    raise SystemExit('not interrupted')\n"
    )
    with pytest.raises(KeyboardInterrupt) as raised:
        importlib.import_module("slow_module")
    assert raised.value.__context__ is None


def test_it_does_nothing_on_another_thread():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(whole_imports()(lambda: "done")).result() == "done"
