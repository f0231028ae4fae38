"""`try smol` on an idle machine, and beside four processes that only compute. Three seeds each."""

import contextlib
import subprocess
import sys

from smol import timed

from lorakit.cores import usable_cores
from support.results import save

BUSY = 4


@contextlib.contextmanager
def busy_processes():
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(BUSY)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def tries():
    return [timed(sys.executable, "try", "smol", f"--set=seed={seed}")[0] for seed in range(3)]


if __name__ == "__main__":
    idle_s = tries()
    with busy_processes():
        busy_s = tries()
    cores = usable_cores()
    fair_share = min(1, cores / (BUSY + 1))  # of one core, for one thread
    results = {"idle_s": idle_s, "busy_s": busy_s, "cores": cores, "fair_share_of_a_core": fair_share}
    print(results)
    save("busy", results)
