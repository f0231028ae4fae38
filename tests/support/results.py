"""Benchmarks keep their figures in data/runs/, each with the command and the machine that made it."""

import json
import os
import platform
import sys
from pathlib import Path

from . import ROOT


def save(name, figures):
    script = Path(sys.argv[0]).resolve().relative_to(ROOT).as_posix()
    made = {
        "kind": "measured",
        "command": " ".join(["python", script, *sys.argv[1:]]),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, no GPU",
    }
    rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in (made | figures).items())
    (ROOT / "data" / "runs" / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")
