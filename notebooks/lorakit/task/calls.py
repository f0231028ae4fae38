"""Runs a function off the caller's event loop, and against a clock.

Plain functions each get a thread. Async ones share one event loop, so they can share a client or a
semaphore.
"""

import asyncio
import ctypes
import functools
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from ..errors import RewardError

_log = logging.getLogger(__name__)

SLOW_S = 10.0  # for one call: worth a warning
HUNG_S = 280.0  # just before TRL gives up, with no word of the reward

_Outcome = tuple[Any, BaseException | None]
_loop_lock = threading.Lock()


async def call_tool(tool: Callable[..., Any], arguments: Any, timeout_s: float) -> tuple[str, str]:
    """The tool's answer, and the rollout's ending if there was none.

    Nothing that it raises can end the run.
    """
    deadline = asyncio.timeout(timeout_s)
    try:
        async with deadline:
            answer, ending = str(await off_this_loop(lambda: tool(**arguments))), ""
    except (Exception, SystemExit) as error:
        answer, ending = f"{type(error).__name__}: {error}", "tool_error"
    if deadline.expired():
        await asyncio.to_thread(_abandon_a_blocked_loop, timeout_s)
        return f"No answer in {timeout_s:g} s.", "tool_timeout"
    return answer.encode(errors="replace").decode(), ending  # no tokenizer takes a lone surrogate


async def timed(what: str, work: Awaitable[Any]) -> Any:
    """For code that training cannot do without: a warning if it is slow, and RewardError if it hangs."""
    warning = asyncio.get_running_loop().call_later(SLOW_S, _warn_once, what)
    try:
        return await asyncio.wait_for(work, HUNG_S)
    except TimeoutError:
        raise RewardError(f"{what} has not returned for {HUNG_S:.0f} s. Give its slow calls a timeout.") from None
    finally:
        warning.cancel()


def start(work: Coroutine[Any, Any, Any]) -> Future[Any]:
    """On another thread, since a notebook's own already has an event loop."""
    return asyncio.run_coroutine_threadsafe(work, _background_loop("kit"))


@functools.cache
def _warn_once(what: str) -> None:
    _log.warning("%s has taken over %.0f s, and the rest waits for it.", what, SLOW_S)


async def off_this_loop(call: Callable[[], Any]) -> Any:
    """Each call has a thread of its own, since calls that never return would use up a pool."""
    outcome: Future[_Outcome] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result((call(), None))
        except BaseException as error:
            outcome.set_result((None, error))

    thread = threading.Thread(target=work, name="tool", daemon=True)
    thread.start()
    try:
        result = _unwrap(await asyncio.wrap_future(outcome))
    finally:
        if not outcome.done():  # an endless loop would slow every other rollout
            _interrupt(thread)
    if inspect.isawaitable(result):
        return _unwrap(await asyncio.wrap_future(_on_users_loop(result)))
    return result


def _interrupt(thread: threading.Thread) -> None:
    """Raises SystemExit in it, at its next line of Python."""
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))


def awaited(result: Any) -> Any:
    """What a function returned, once it is there. This blocks."""
    return _unwrap(_on_users_loop(result).result()) if inspect.isawaitable(result) else result


def _on_users_loop(work: Awaitable[Any]) -> Future[_Outcome]:
    async def caught() -> _Outcome:
        try:
            return await work, None
        except BaseException as error:  # SystemExit would end the loop
            return None, error

    with _loop_lock:
        return asyncio.run_coroutine_threadsafe(caught(), _background_loop("user"))


def _unwrap(outcome: _Outcome) -> Any:
    result, error = outcome
    if error is None:
        return result
    if isinstance(error, Exception | SystemExit):
        raise error
    # CancelledError or KeyboardInterrupt would pass for the caller's own, and nobody would catch
    # the others.
    raise RuntimeError(f"it raised {type(error).__name__}").with_traceback(error.__traceback__)


@functools.cache
def _background_loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"{name}-loop", daemon=True).start()
    return loop


def _abandon_a_blocked_loop(patience_s: float) -> None:
    """An async tool that blocks holds up every other async call. Later ones get a new loop."""
    answered = threading.Event()
    with _loop_lock:
        loop = _background_loop("user")
    loop.call_soon_threadsafe(answered.set)
    if not answered.wait(patience_s):
        with _loop_lock:
            if _background_loop("user") is loop:
                _background_loop.cache_clear()
