"""The process backend: a run on this machine."""

import contextlib
import fcntl
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError, RunError
from ..proxy import ProxyConfig
from ..recipe import Recipe
from .fleet import LocalReplicas, find_vllm
from .prepare import begin_attempt, prepare
from .processes import Processes, free_ports
from .services import TOKEN_ENV, Folders, Vllm, local_plan
from .task import Say

SYNC_ENABLED = "Adapter-only vLLM sync enabled"
LOCK = ".lock"


class LocalRun:
    """A run in progress. Iterating gives each step's metrics and ends with the training."""

    def __init__(self, records: Path, processes: Processes, say: Say, token: str = "") -> None:
        self._records, self.processes, self._say, self._token = records, processes, say, token
        self._step = 0
        self._training = False
        self._proxy_lines = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while True:
            over = self._check_processes()
            self._pass_on_logs()
            if self._training:  # until then, the file may be an earlier attempt's
                for row in runfolder.read_rows(self._records / runfolder.METRICS):
                    if row["step"] > self._step:
                        self._step = row["step"]
                        yield row
            if over:
                return
            time.sleep(0.5)

    @property
    def replicas(self) -> LocalReplicas:
        """To kill a replica or inject a fault while the run goes on."""
        return LocalReplicas(self.processes, self._token)

    def _roles_running(self) -> set[str]:
        return {self.processes.services[name].role for name in self.processes.running}

    def _check_processes(self) -> bool:
        reports, fatal = [], False
        for name, code in self.processes.collect_ended().items():
            role = self.processes.services[name].role
            if role == "trainer" and code == 0:
                continue
            reports.append(self.processes.obituary(name, code))
            # The proxy carries a run past the loss of a replica. One that never started is a mistake to mend first.
            fatal |= not (role in ("replica", "gateway") and self._step and self._has_a_replica())
        if fatal:
            raise RunError("\n".join(reports))
        for report in reports:
            self._say(f"{report}\nTraining goes on with the other replicas.")
        return "trainer" not in self._roles_running()

    def _has_a_replica(self) -> bool:
        running = self.processes.running
        return any(name.startswith("replica") and name.replace("replica", "gateway") in running for name in running)

    def _pass_on_logs(self) -> None:
        if not self._training and SYNC_ENABLED in self.processes.log("trainer"):
            self._training = True
            self._say(f"{SYNC_ENABLED}.")
        lines = self.processes.log("proxy").split("\n")[:-1]
        for line in lines[self._proxy_lines :]:
            # That our own replicas are still starting is no news.
            if " WARNING " in line and (self._step or "is not in use" not in line or not self._has_a_replica()):
                self._say("Warning: " + line.partition(" WARNING ")[2])
        self._proxy_lines = len(lines)


@contextlib.contextmanager
def start(recipe: Recipe, out: str | Path, say: Say = print) -> Iterator[LocalRun]:
    """Start or resume a run. Leaving the block ends every process, whatever the reason."""
    if recipe.backend != "local":
        raise InputError("`start` runs on this machine, and this recipe has backend=jobs. Use `run`.")
    out, vllm = Path(out).resolve(), find_vllm(recipe)
    if recipe.replica_urls:
        try:
            ProxyConfig(recipe.replica_urls, recipe.replica_token_env or None)
        except ValueError as error:
            raise InputError(f"replica_urls, replica_token_env: {error}") from None
    prepare(recipe, out, say)
    with _only_user_of(out), tempfile.TemporaryDirectory(prefix="lorasync-") as mirrors:
        folders = Folders(out, out, Path(mirrors), begin_attempt(out, say))
        with start_processes(recipe, folders, vllm, say) as running:
            yield running


@contextlib.contextmanager
def start_processes(recipe: Recipe, folders: Folders, vllm: Vllm, say: Say) -> Iterator[LocalRun]:
    token = os.environ.get(TOKEN_ENV) or secrets.token_urlsafe()  # `replicas` may have set it for its gateways
    with Processes(folders.records / "logs", {TOKEN_ENV: token}) as processes:
        for service in local_plan(recipe, folders, free_ports(), vllm):
            processes.start(service)
        yield LocalRun(folders.records, processes, say, token)


def launcher_of(out: Path) -> int | None:
    """The process id of the launcher that is using this folder, if one is."""
    with contextlib.suppress(FileNotFoundError), (out / LOCK).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            host, _, pid = lock.read().partition(" ")
            return int(pid) if host == socket.gethostname() else None  # the folder may be a shared one
    return None


def progress_line(row: dict[str, Any], steps: int) -> str:
    figures = {"reward": "reward", "staleness": "sample/staleness_mean", "seconds": "perf/step_s"}
    shown = "".join(f"  {label} {row[key]:.2f}" for label, key in figures.items() if row.get(key) is not None)
    return f"step {row['step']:>{len(str(steps))}}/{steps}{shown}"


@contextlib.contextmanager
def _only_user_of(out: Path) -> Iterator[None]:
    with (out / LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is using {out}.") from None
        lock.truncate(0)
        print(socket.gethostname(), os.getpid(), file=lock, flush=True)
        yield
