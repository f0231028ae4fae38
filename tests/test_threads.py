"""Threads follow the free cores. The clock and the cores' counters are made up."""

from types import SimpleNamespace

import pytest

from lorakit import threads


class Machine:
    """Its scheduler gives every busy thread an equal share."""

    def __init__(self, monkeypatch, cores, limit):
        self.cores, self.threads = cores, limit
        self.now = self.used = self.idle = 0.0
        clock = SimpleNamespace(monotonic=lambda: self.now, process_time=lambda: self.used)
        torch = SimpleNamespace(get_num_threads=lambda: self.threads, set_num_threads=self.set_threads)
        monkeypatch.setattr(threads, "time", clock)
        monkeypatch.setattr(threads, "torch", torch)
        monkeypatch.setattr(threads, "os", SimpleNamespace(sched_getaffinity=lambda _: set(range(cores))))
        monkeypatch.setattr(threads, "psutil", SimpleNamespace(cpu_times=self.cpu_times))
        monkeypatch.setattr(threads, "usable_cores", lambda: cores)
        self.follower = threads.Threads()

    def set_threads(self, count):
        self.threads = count

    def cpu_times(self, percpu):
        out_of_reach = [SimpleNamespace(idle=self.now)] * 8
        return [SimpleNamespace(idle=self.idle / self.cores)] * self.cores + out_of_reach

    def run_beside(self, others, seconds=10):
        for _ in range(seconds):
            busy = self.threads + others
            self.now += 1
            self.used += self.threads * min(1, self.cores / busy)
            self.idle += max(0, self.cores - busy)
            self.follower.adjust()
        return self.threads


@pytest.mark.parametrize(("cores", "others", "expected"), [(2, 1, 1), (2, 4, 1), (8, 3, 5), (8, 16, 1)])
def test_threads_give_way_to_other_work_and_come_back(monkeypatch, cores, others, expected):
    machine = Machine(monkeypatch, cores, limit=cores)
    assert machine.run_beside(0) == cores
    assert machine.run_beside(others) == expected
    assert machine.run_beside(0, seconds=1) == cores


def test_the_users_limit_holds_and_is_restored(monkeypatch):
    machine = Machine(monkeypatch, cores=8, limit=3)
    assert machine.run_beside(0) == 3
    assert machine.run_beside(16) == 1
    machine.follower.restore()
    assert machine.threads == 3
