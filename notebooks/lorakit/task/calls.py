"""Calls a tool so that nothing it raises, and no wait of its own, can end the run."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


async def call_tool(tool: Callable[..., Any], arguments: Any, timeout_s: float) -> tuple[str, str]:
    """The tool's answer, and the rollout's ending if there was none."""
    deadline = asyncio.timeout(timeout_s)
    try:
        async with deadline:
            is_async = inspect.iscoroutinefunction(tool)
            return str(await (tool(**arguments) if is_async else _on_a_thread(tool, arguments))), ""
    except (Exception, SystemExit) as error:
        if deadline.expired():
            return f"No answer in {timeout_s:g} s.", "tool_timeout"
        return f"{type(error).__name__}: {error}", "tool_error"


async def _on_a_thread(tool: Callable[..., Any], arguments: Any) -> Any:
    """Each call has its own, since calls that never return would use up a pool."""
    outcome: Future[tuple[Any, BaseException | None]] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result((tool(**arguments), None))
        except BaseException as error:
            outcome.set_result((None, error))

    thread = threading.Thread(target=work, name="tool", daemon=True)
    thread.start()
    try:
        result, error = await asyncio.wrap_future(outcome)
    finally:
        if not outcome.done():  # an endless loop would slow every other rollout
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    if error:
        raise error
    return result
