"""The program that runs the user's rewards, tools and environment. `user_process.py` starts it, and asks it things.

It is as near to the user's own script as can be. Rewards run on the main thread, where signals
work, and no torch is loaded, so a reward can fork. Tools and environments run side by side on other
threads.
"""

import contextlib
import copy
import faulthandler
import inspect
import itertools
import logging
import os
import queue
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..errors import RewardError
from . import algebra, calls
from .loading import Loader, Source
from .reward_calls import as_numbers, call_reward, with_python_names


class Setup(NamedTuple):
    """The first message.

    `secrets` are variables that the files see only while they are imported.
    """

    rewards: list[Source]
    tools: list[Source]
    environment: Source | None
    secrets: dict[str, str]
    scratch: Path
    frozen_s: float


class Opening(NamedTuple):
    """How a conversation starts. `seat` names its environment in later requests."""

    seat: int
    prompt: list[dict[str, Any]]
    tools: list[dict[str, Any]]  # as the model is told of them


class _Seat(NamedTuple):
    tools: dict[str, Callable[..., Any]]
    environment: Any


class UsersCode:
    """The loaded files.

    Each public method answers the request of that name, and raises only RewardError.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._rewards: dict[Source, Callable[..., Any]] = {}
        self._tools: list[Callable[..., Any]] = []
        self._new_environment: Any = None
        self._idle: list[Any] = []
        self._seats: dict[int, _Seat] = {}
        self._seat_numbers = itertools.count()
        self._schemas: dict[str, dict[str, Any]] = {}

    def load(self) -> None:
        setup, loader = self._setup, Loader(self._setup.scratch)
        os.environ.update(setup.secrets)
        for source in setup.rewards:
            with _blaming("reward", source):
                self._rewards[source] = loader.load(source)
        for source in setup.tools:
            with _blaming("tools", source):
                found = loader.load(source)
                self._tools += found if isinstance(found, list | tuple) else [found]
        if setup.environment:
            with _blaming("environment", setup.environment):
                self._new_environment = loader.load(setup.environment)
        for name in setup.secrets:
            os.environ.pop(name, None)
        for tool in self._tools:  # the first one takes a second, which no rollout should wait for
            self._schema(tool)

    def reward(self, source: Source, columns: dict[str, Any], strict: bool) -> list[float | None]:
        return call_reward(self._rewards[source], source, columns, strict)

    async def open(self, problem: dict[str, Any]) -> Opening:
        prompt, environment = problem["prompt"], None
        if self._setup.environment:
            with _blaming("environment", self._setup.environment):
                environment = await self._free_environment()
                # It may use up what it is given.
                columns = with_python_names(copy.deepcopy(problem))
                observation = await calls.off_this_loop(lambda: environment.reset(**columns))
                *earlier, last = prompt
                words = last["content"] + ("" if observation is None else observation)
                prompt = [*earlier, last | {"content": words}]
        tools = [*self._tools, *_tools_of(environment)]
        schemas = [self._schema(tool) for tool in tools]
        names = [tool.__name__ for tool in tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise RewardError(f"Two tools are named {twice[0]}.")
        seat = next(self._seat_numbers)
        self._seats[seat] = _Seat(dict(zip(names, tools, strict=True)), environment)
        return Opening(seat, prompt, schemas)

    async def call_tool(
        self,
        seat: int,
        name: str,
        arguments: Any,
        timeout_s: float,
    ) -> tuple[str, str]:
        return await calls.call_tool(self._seats[seat].tools[name], arguments, timeout_s)

    async def close(self, seat: int, reusable: bool) -> dict[str, float | None]:
        """Frees the seat's environment for another conversation.

        Returns its reward, if it has one.
        """
        environment, rewards = self._seats.pop(seat).environment, {}
        if self._setup.environment and hasattr(environment, "get_reward"):
            with _blaming("environment", self._setup.environment):
                value = await calls.off_this_loop(environment.get_reward)
                (rewards[type(environment).__name__],) = as_numbers([value], 1)
        if environment is not None and reusable:
            self._idle.append(environment)
        return rewards

    async def _free_environment(self) -> Any:
        return self._idle.pop() if self._idle else await calls.off_this_loop(self._new_environment)

    def _schema(self, tool: Callable[..., Any]) -> dict[str, Any]:
        name = getattr(tool, "__name__", repr(tool))
        if name not in self._schemas:
            try:
                self._schemas[name] = _json_schema(tool)
            except Exception as error:
                rule = "must be a function with type hints, and a docstring that has each argument under `Args:`"
                raise RewardError(f"The tool {name!r} {rule}. {error}") from None
        return self._schemas[name]


def _json_schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from unittest.mock import patch

    from transformers.utils import chat_template_utils

    # It would import torch, only to know the type hint of a tensor.
    with patch.object(chat_template_utils, "is_torch_available", lambda: False):
        return chat_template_utils.get_json_schema(tool)


def _tools_of(environment: Any) -> list[Callable[..., Any]]:
    methods = inspect.getmembers(environment, inspect.ismethod)
    return [method for name, method in methods if name not in ("reset", "get_reward") and name[0] != "_"]


@contextlib.contextmanager
def _blaming(key: str, source: Source) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        raise RewardError(f"{key}={source.label} failed:\n{source.explain(error)}") from None


class _Server(logging.Handler):
    """Takes (number, method, arguments), and sends (kind, number, value).

    The kit's own warnings go back too.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection, self._sending = connection, threading.Lock()
        self._setup: Setup = connection.recv()
        self._code = UsersCode(self._setup)
        self._for_the_main_thread: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pid = os.getpid()

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, name="listener", daemon=True).start()
        threading.Thread(target=self._put_off_the_end, name="pulse", daemon=True).start()
        while True:
            number, method, arguments = self._for_the_main_thread.get()
            with self._reporting_errors(number):
                value = method(*arguments)
                self._send("grader_failures", 0, algebra.grader.failures)
                self._send("result", number, value)

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._pid:  # a fork of this process must not write into its messages
            self._send("warning", 0, record.getMessage())

    def _listen(self) -> None:
        try:
            while True:
                number, name, arguments = self._connection.recv()
                method = getattr(self._code, name)
                if inspect.iscoroutinefunction(method):
                    calls.start(self._answer(number, method(*arguments)))
                else:
                    self._for_the_main_thread.put((number, method, arguments))
        finally:  # the parent has gone, and nothing that a reward has started may outlive it
            shutil.rmtree(self._setup.scratch, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)

    async def _answer(self, number: int, work: Any) -> None:
        with self._reporting_errors(number):
            self._send("result", number, await work)

    @contextlib.contextmanager
    def _reporting_errors(self, number: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._send("error", number, str(error) if isinstance(error, RewardError) else repr(error))

    def _send(self, kind: str, number: int, value: Any) -> None:
        with self._sending:
            self._connection.send((kind, number, value))

    def _put_off_the_end(self) -> None:
        """Code that holds the interpreter's lock stops every clock here.

        The process then ends, with its stacks.
        """
        while True:
            faulthandler.dump_traceback_later(self._setup.frozen_s, exit=True)
            time.sleep(min(1, self._setup.frozen_s / 4))


def main() -> NoReturn:
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    server = _Server(Connection(descriptor))
    logger = logging.getLogger(__name__.rpartition(".")[0])
    logger.handlers, logger.propagate = [server], False
    server.serve()
