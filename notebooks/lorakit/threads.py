"""Keeps torch's threads to the cores that other programs leave free.

Threads wait for each other after every operation. If one of them has no core, all are stuck, and two threads on a
busy machine take many times as long as one.
"""

import os
import time

import psutil
import torch

from .cores import usable_cores

WINDOW_S = 0.2  # Linux counts idle time in hundredths of a second
NEARLY_FREE = 0.2  # of a core: a proxy or an editor beside us is no reason to give one up


class Threads:
    """Call `adjust` before each pass of a model, on the thread that runs it.

    It never goes above the number that torch had at the start, so OMP_NUM_THREADS stays the limit.
    """

    def __init__(self) -> None:
        self._at_the_start = torch.get_num_threads()
        self._most = self._count = min(self._at_the_start, usable_cores())
        self._since, self._available_s = time.monotonic(), _available_s()

    def adjust(self) -> None:
        elapsed = time.monotonic() - self._since
        if self._most > 1 and elapsed >= WINDOW_S:
            available_s = _available_s()
            free_cores = (available_s - self._available_s) / elapsed
            self._count = max(1, min(self._most, int(free_cores + NEARLY_FREE)))
            self._since, self._available_s = self._since + elapsed, available_s
        _set(self._count)

    def restore(self) -> None:
        """For a process that goes on to other work, such as a notebook's."""
        _set(self._at_the_start)


def _set(count: int) -> None:
    if torch.get_num_threads() != count:  # setting it empties oneDNN's cache
        torch.set_num_threads(count)


def _available_s() -> float:
    """The seconds that this process has used, and those that its cores have been idle."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):  # a Mac has none
        allowed = os.sched_getaffinity(0)
        # A container may list only its own cores, which are then all allowed.
        cores = [core for number, core in enumerate(cores) if number in allowed or len(cores) <= len(allowed)]
    return time.process_time() + sum(core.idle for core in cores)
