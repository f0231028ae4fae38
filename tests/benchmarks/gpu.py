"""Measures the kit on this machine's GPU, with no network, and writes one file that you could send us.

Each part runs in a process of its own, so one that fails or runs out of time loses no other. The large models have
the published shapes and random weights. With --small they shrink, to try this script on a CPU.
FlashAttention-3 would be a download, so PyTorch's own kernel takes its place.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lorakit import runfolder
from lorakit.devices import T4_GENERATION, find_card
from lorakit.launch import services
from lorakit.launch.prepare import environment
from lorakit.torch_quirks import allocator_environment

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS))
from support import cards, gpu_parts  # noqa: E402


class Part(NamedTuple):
    measure: Callable
    share: int  # of the time. What a part leaves goes to the next
    needs_cuda: bool = False  # or the CPU in its place
    as_t4: bool = False  # in the T4's precision, on a newer card

    def suits(self, device):
        if self.as_t4:
            return find_card(device).generation > T4_GENERATION
        return device != "mps" or not self.needs_cuda


PARTS = {
    "toy_run": Part(gpu_parts.toy_run, 2),
    "trainer_memory": Part(gpu_parts.trainer_memory, 1),
    "engine_memory": Part(gpu_parts.engine_memory, 1),
    "preset_run": Part(gpu_parts.preset_run, 3),
    "fsdp2_resume": Part(gpu_parts.fsdp2_resume, 2, needs_cuda=True),
    "step_speed": Part(gpu_parts.step_speed, 4, needs_cuda=True),
    "toy_run_as_t4": Part(gpu_parts.toy_run, 2, as_t4=True),
    "trainer_memory_as_t4": Part(gpu_parts.trainer_memory, 1, as_t4=True),
    "engine_memory_as_t4": Part(gpu_parts.engine_memory, 1, as_t4=True),
    "preset_run_as_t4": Part(gpu_parts.preset_run, 3, as_t4=True),
}


def scrubbed(text):
    """Without secrets, folders or the machine's name."""
    secrets = [value for name, value in os.environ.items() if re.search("TOKEN|SECRET|KEY|PASSWORD", name.upper())]
    for private in (*secrets, str(Path.home()), platform.node()):
        text = text.replace(private, "[hidden]") if len(private) > 5 else text
    text = re.sub(r"hf_\w{20,}", "[hidden]", text)
    return re.sub(r"""[^\s"'=(]*/[^\s"']*/|(?<![\w.])/(?=\w)""", ".../", text)


def attempt(command, figures, limit_s, env=None):
    """How the command ended, with what it had written to the file `figures` by then."""
    log, started = figures.with_suffix(".log"), time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True, env=env)
    try:
        outcome = "failed" if process.wait(limit_s) else "done"
    except subprocess.TimeoutExpired:
        outcome = "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    result = {"outcome": outcome, "wall_s": round(time.monotonic() - started)}
    result |= json.loads(figures.read_text()) if figures.exists() else {}
    if outcome != "done":
        result["log"] = scrubbed(log.read_text(errors="replace")).splitlines()[-40:]
    return result


def measure(name, options):
    figures = {}
    for more in PARTS[name].measure(options.device, options.inside / name, options.small):
        figures |= more
        runfolder.write_json(options.inside / f"{name}.json", figures)


def measure_all(names, options, started):
    card = find_card(options.device)
    report = {"kind": "measured, except modelled_gb", "small": options.small, "device": options.device}
    report |= {"card": card._asdict(), **environment(), "parts": {}}
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    os.environ |= allocator_environment()  # as in a run
    runfolder.write_json(options.out, report)
    due = started
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in names:
            part = PARTS[name]
            print(f"{name}: {part.measure.__doc__}", flush=True)
            due += 60 * options.minutes * part.share / sum(PARTS[each].share for each in names)
            flags = services.flags(parts=name, device=options.device, small=options.small, inside=folder)
            env = os.environ | ({"PYTHONPATH": cards.python_path()} if part.as_t4 else {})
            command = [sys.executable, __file__, *flags]
            result = attempt(command, Path(folder, f"{name}.json"), due - time.monotonic(), env)
            report["parts"][name] = result
            runfolder.write_json(options.out, report)
            print(f"  {result['outcome']} after {result['wall_s']} s", *result.get("log", [])[-1:], flush=True)
    print(f"Wrote {options.out}.")
    return all(result["outcome"] == "done" for result in report["parts"].values())


if __name__ == "__main__":
    started, names = time.monotonic(), list(PARTS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--minutes", type=float, default=20, help="for all parts together")
    parser.add_argument("--small", action="store_true", help="small models and few steps")
    parser.add_argument("--device", help=argparse.SUPPRESS)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)  # the folder, in a part's own process
    options = parser.parse_args()
    options.device = options.device or next(filter(find_card, ("cuda", "mps", "cpu")))
    chosen = [name for name in PARTS if name in options.parts]
    if options.inside:
        measure(*chosen, options)
    elif options.device == "cpu" and not options.small:
        parser.error("torch finds no GPU here. To try this script on a CPU, add --small.")
    else:
        possible = [name for name in chosen if PARTS[name].suits(options.device)]
        sys.exit(not measure_all(possible, options, started))
