"""Simulated time for one event loop, so that a test of timeouts goes the same way on a busy machine."""

import asyncio
import contextlib
import time
from unittest import mock

TURN_S = 0.0002  # what each turn of the loop takes, whatever it does


@contextlib.contextmanager
def simulated_time():
    """`time.monotonic` moves with the loop's turns, and jumps to the next timer when nothing is ready.

    The sockets are real, so their other ends must be on this loop too. Work in a thread takes one turn.
    """
    loop, now = asyncio.get_running_loop(), time.monotonic()
    select, run_in_executor = loop._selector.select, loop.run_in_executor
    in_threads = set()

    def one_turn(timeout):
        nonlocal now
        must_wait = timeout is None or (in_threads and timeout)
        ready = select(None if must_wait else 0)
        now += TURN_S if ready or must_wait else max(timeout, TURN_S)
        return ready

    def counted(*arguments):
        work = run_in_executor(*arguments)
        in_threads.add(work)
        work.add_done_callback(in_threads.discard)
        return work

    with (
        mock.patch.object(time, "monotonic", lambda: now),
        mock.patch.object(loop._selector, "select", one_turn),
        mock.patch.object(loop, "run_in_executor", counted),
    ):
        yield
