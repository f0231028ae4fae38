"""Runs `by_hand/train.py` on the toy from a notebook's cell, while the cell's own server keeps answering."""

import asyncio
import re
import sys
from collections.abc import Callable
from pathlib import Path

from .cores import usable_cores
from .course import ROOT
from .errors import RunError
from .launch.processes import Processes
from .launch.services import Service
from .local import toy

TRAIN_PY = ROOT / "notebooks/by_hand/train.py"
SHARING_THE_CORES = 3  # the trainer and two replicas
_TRAINING_BAR = re.compile(r"\r *\d+%\|[^|]*\| (\d+)/(\d+)")  # every other bar starts with a title


async def run_train_py(url: str, folder: Path, tell: Callable[[str], None], **flags: object) -> None:
    """Train the toy through the server at `url`, into `folder`. `tell` gets the step, and `flags` go to the script.

    However the cell ends, the script ends too. Its output is in `folder/logs/train.py.log`.
    """
    flags |= {"model": toy.MODEL, "data": toy.FILES, "output_dir": folder, "vllm_server_base_url": url}
    command = [sys.executable, str(TRAIN_PY), "--use_cpu"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    threads = max(1, min(4, usable_cores() // SHARING_THE_CORES))
    script = Service(TRAIN_PY.name, "trainer", command, {"OMP_NUM_THREADS": str(threads)})

    with Processes(folder / "logs") as processes:
        processes.start(script)
        tell("starting")
        ended: dict[str, int] = {}
        while not ended:
            await asyncio.sleep(0.25)
            ended = processes.collect_ended()
            if bars := _TRAINING_BAR.findall(processes.log(script.name)):
                step, steps = bars[-1]
                tell(f"step {step} of {steps}")
        if code := ended[script.name]:
            raise RunError(processes.obituary(script.name, code))
