"""Starts services as local processes, none of which outlives its launcher."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

from .. import events
from ..errors import ending, quoted
from ..stacks import STACKS_ENV
from .services import Service

_TORCHRUNS_OWN = re.compile(r"(failed \(exitcode: .*\n)[\s\S]*")  # its traceback and summary, which name no cause


def free_ports() -> Iterator[int]:
    given = set()
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in given:
            given.add(port)
            yield port


@contextlib.contextmanager
def handled(handler: Callable[[int, object], object], *signals: int) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()  # only that one runs handlers
    with contextlib.ExitStack() as restore:
        for signum in signals if on_main_thread else ():
            restore.callback(signal.signal, signum, signal.signal(signum, handler) or signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C and `kill` take effect at the end of this block."""
    arrived: list[int] = []
    try:
        with handled(lambda signum, _: arrived.append(signum), signal.SIGINT, signal.SIGTERM):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


class Tail:
    """Reads a growing file once through."""

    def __init__(self, path: Path, start: int = 0) -> None:
        self._path, self._position = path, start

    def new_lines(self) -> list[str]:
        """The whole lines that have been added since the last call."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._position)
            whole, end, _unfinished = file.read().rpartition(b"\n")
        self._position += len(whole + end)
        return whole.decode(errors="replace").split("\n") if end else []


class Processes:
    """Each service leads its own process group, so ending it also ends whatever it started.

    `scratch` is a temporary folder for them, which goes when they do.
    """

    def __init__(self, logs: Path, secrets: Mapping[str, str] | None = None) -> None:
        self.logs, self._secrets = logs, dict(secrets or {})
        self.services: dict[str, Service] = {}
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._log_start: dict[str, int] = {}

    def __enter__(self) -> Self:
        self.logs.mkdir(parents=True, exist_ok=True)
        self.scratch = Path(tempfile.mkdtemp(prefix="lorasync-"))
        self.events = self.scratch / "events.jsonl"
        command = [sys.executable, "-I", str(Path(__file__).with_name("reaper.py")), str(self.scratch)]
        self._reaper = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for name in reversed(list(self.running)):
                # The proxy has records to write and may have replicas to resume.
                self.stop(name, grace_s=5 if self.services[name].role == "proxy" else 0)
        finally:
            self._reaper.communicate()

    @_uninterrupted()  # or a process could exist that neither this object nor the reaper knows of
    def start(self, service: Service) -> None:
        shared = child_environment()
        env = shared | self._secrets | {STACKS_ENV: str(self.scratch), events.FILE_ENV: str(self.events)} | service.env
        if "PYTHONPATH" in shared and "PYTHONPATH" in service.env:
            env["PYTHONPATH"] += os.pathsep + shared["PYTHONPATH"]
        with (self.logs / f"{service.name}.log").open("ab") as log:
            self._log_start[service.name] = log.tell()
            process = subprocess.Popen(
                service.command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        print(f"+{process.pid}", file=self._reaper.stdin, flush=True)
        self.services[service.name], self.running[service.name] = service, process

    def stop(self, name: str, grace_s: float = 0) -> None:
        process = self.running.pop(name)
        if grace_s:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace_s)
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a dead group
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"-{process.pid}", file=self._reaper.stdin, flush=True)

    def terminate_all(self) -> None:
        """Safe from any thread. The owner still finds them in `collect_ended`."""
        for process in list(self.running.values()):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGTERM)

    def collect_ended(self) -> dict[str, int]:
        """The services that have ended by themselves since the last call, with their exit codes."""
        ended = {name: code for name, process in self.running.items() if (code := process.poll()) is not None}
        for name in ended:
            self.stop(name)
        return ended

    def log(self, name: str) -> str:
        """What the service has written since it was last started."""
        return (self.logs / f"{name}.log").read_bytes()[self._log_start[name] :].decode(errors="replace")

    def tail(self, name: str) -> "Tail":
        """Follows what the service writes, from its last start on."""
        return Tail(self.logs / f"{name}.log", self._log_start[name])

    def obituary(self, name: str, code: int) -> str:
        log = _TORCHRUNS_OWN.sub(r"\1", self.log(name))
        return quoted(f"{name} {ending(code)}. The end of {self.logs / name}.log:", log.splitlines())


def child_environment() -> dict[str, str]:
    env = os.environ | {"PYTHONUNBUFFERED": "1", "TOKENIZERS_PARALLELISM": "false", "TRL_EXPERIMENTAL_SILENCE": "1"}
    env["no_proxy"] = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1"]))
    env.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL's usage ping would be a toy run's only use of the network
    env.pop("MPLBACKEND", None)  # a notebook's, which another environment may not have
    return env
