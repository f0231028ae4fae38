"""A launcher whose trainer and engines only sleep, for tests of how a run ends. Its proxy and gateways are real.

`python sleepers.py run ...` is such a `lorasync`. In a test's own process, put `module` in place of `services.module`.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from lorakit import events, runfolder

LAUNCHER = (sys.executable, "-P", __file__)
ASLEEP = ("local.engine", "train.script")


def module(name):
    package = "lorasync" if name == "proxy" else "lorakit"
    return [*LAUNCHER, name] if name in ASLEEP else [sys.executable, "-P", "-m", f"{package}.{name}"]


def log_one_step(records):
    (records / runfolder.METRICS).write_text(json.dumps({"step": 1}) + "\n")
    events.send_to_launcher()
    events.tell("training", "Training.")


if __name__ == "__main__":
    if sys.argv[1] not in ASLEEP:
        from lorakit.launch import services
        from lorasync.cli import main

        services.module = module
        sys.exit(main())
    subprocess.Popen(["sleep", "600"])  # as a trainer has its worker, and vLLM its engine core
    if sys.argv[1] == "train.script":
        log_one_step(Path(sys.argv[sys.argv.index("--records") + 1]))
    time.sleep(600)
