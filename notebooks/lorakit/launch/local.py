"""The process backend: a run on this machine."""

import contextlib
import json
import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorasync.proxy import ProxyConfig
from lorasync.sync.courier import secret_for
from lorasync.sync.receiver import SECRET_ENV

from .. import notes, runfolder
from ..devices import require_card
from ..errors import InputError, RunError
from ..notes import SYNC_ENABLED
from ..recipe import Recipe
from ..stalls import EVALUATING, Patience, stacks
from . import lock
from .fleet import LocalReplicas, find_vllm
from .memory import check_room
from .prepare import _as_begun, begin_attempt, prepare_locked
from .processes import Processes, Tail, free_ports
from .services import TOKEN_ENV, Folders, Vllm, local_plan
from .task import Say

POLL_S = 0.1
FULL_DISK_BYTES = 1 << 20


class LocalRun:
    """A run in progress. Iterating gives each step's metrics, and ends with the training or when it is stopped."""

    def __init__(
        self, records: Path, processes: Processes, say: Say, token: str = "", patience: Patience | None = None
    ) -> None:
        self._records, self.processes, self._say, self._token = records, processes, say, token
        self._patience = patience or Patience(Recipe())
        self.echo = False  # whether to show the trainer's whole log until the first step
        self.stopped = False
        self._step = 0
        self._errors: list[str] = []
        self._crashes: list[str] = []
        self._metrics: Tail | None = None
        self._proxy_log = processes.tail("proxy")
        self._trainer_logs = [processes.tail(name) for name, s in processes.services.items() if s.role == "trainer"]
        self._unread: deque[str] = deque()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while True:
            ended = self.processes.collect_ended()
            self._pass_on_logs()
            self._unread += self._metrics.new_lines() if self._metrics else []
            while self._unread:
                row = json.loads(self._unread.popleft())
                self._step = row["step"]
                self._patience.stepped(row)
                yield row
            if self.stopped:
                return
            self._judge(ended)
            if not any(self.processes.services[name].role == "trainer" for name in self.processes.running):
                return
            if complaint := self._patience.complaint():
                where = stacks(self.processes.scratch, self.processes.logs / "stacks.log")
                raise RunError("\n".join([complaint, *where, *self._errors, *self._crashes]))
            time.sleep(POLL_S)

    def stop(self) -> None:
        """End the run's processes, from any thread."""
        self.stopped = True
        self.processes.terminate_all()

    @property
    def replicas(self) -> LocalReplicas:
        """To kill a replica or inject a fault while the run goes on."""
        return LocalReplicas(self.processes, self._token)

    def _judge(self, ended: dict[str, int]) -> None:
        reports, fatal = [], False
        for name, code in ended.items():
            role = self.processes.services[name].role
            if role == "trainer" and code == 0:
                continue
            reports.append(self.processes.obituary(name, code))
            # The proxy carries a run past the loss of a replica. One that never started is a mistake to mend first.
            fatal |= not (role in ("replica", "gateway") and self._step and self._has_a_replica())
        if fatal:
            raise RunError("\n".join(self._explained(reports)))
        for report in reports:
            self._say(f"{report}\nTraining goes on with the other replicas.")

    def _explained(self, obituaries: list[str]) -> list[str]:
        """The trainer's own account, where it has given one, in place of the ends of the logs."""
        lines = self._errors or obituaries + self._crashes
        if shutil.disk_usage(self._records).free < FULL_DISK_BYTES:  # then not even a log can say so
            return [*lines, f"The disk that holds {self._records} is full. Make room, and the same command resumes."]
        return lines

    def _has_a_replica(self) -> bool:
        running = self.processes.running
        return any(name.startswith("replica") and name.replace("replica", "gateway") in running for name in running)

    def _pass_on_logs(self) -> None:
        for log in self._trainer_logs:
            heard = [notes.read(line) for line in log.new_lines()]
            if log is self._trainer_logs[0] or not self._errors:  # every rank may fail alike
                self._errors += [text for level, text in heard if level == "ERROR"]
            for level, text in heard:
                if level in ("INFO", "WARNING"):
                    self._say(text if level == "INFO" else f"Warning: {text}")
                elif level == "CRITICAL":
                    self._crashes.append(text)
                elif self.echo and not self._step:
                    self._say("  | " + text.rpartition("\r")[2])  # of a progress bar, its last state
                if level and text.startswith(EVALUATING):
                    self._patience.evaluating()
                if level and text.startswith(SYNC_ENABLED):  # until then, the file may be an earlier attempt's
                    self._metrics = Tail(self._records / runfolder.METRICS)
                    self._patience.started()
        for line in self._proxy_log.new_lines():
            # That our own replicas are still starting is no news.
            if " WARNING " in line and (self._step or "is not in use" not in line or not self._has_a_replica()):
                self._say("Warning: " + line.partition(" WARNING ")[2])


@contextlib.contextmanager
def start(recipe: Recipe, out: str | Path, say: Say = print) -> Iterator[LocalRun]:
    """Start or resume a run. Leaving the block ends every process, whatever the reason."""
    if recipe.backend != "local":
        raise InputError("`start` runs on this machine, and this recipe has backend=jobs. Use `run`.")
    out = Path(out).resolve()
    recipe = _as_begun(recipe, out, say)
    if recipe.device != "cpu" and (verdict := check_room(recipe, require_card(recipe.device))):
        say(verdict)
    vllm = find_vllm(recipe)
    if recipe.replica_urls:
        try:
            ProxyConfig(recipe.replica_urls, recipe.replica_token_env or None)
            secret_for(recipe.transport)
        except ValueError as error:
            raise InputError(f"replica_urls cannot be used: {error} `plan` shows how to start them.") from None
    with lock.only_user_of(out):
        prepare_locked(recipe, out, say, start_over=True)
        folders = Folders(out, out, out, begin_attempt(out, say))
        with start_processes(recipe, folders, vllm, say) as running, lock.on_stop_request(out, running.stop):
            yield running


@contextlib.contextmanager
def start_processes(
    recipe: Recipe, folders: Folders, vllm: Vllm, say: Say, patience: Patience | None = None
) -> Iterator[LocalRun]:
    """`folders.mirrors` gives way to a folder that is removed however the launcher ends."""
    token = os.environ.get(TOKEN_ENV) or secrets.token_urlsafe()  # `replicas` may have set it for its gateways
    secret = os.environ.get(SECRET_ENV) or secrets.token_urlsafe()
    with Processes(folders.records / "logs", {TOKEN_ENV: token, SECRET_ENV: secret}) as processes:
        for service in local_plan(recipe, replace(folders, mirrors=processes.scratch), free_ports(), vllm):
            processes.start(service)
        yield LocalRun(folders.records, processes, say, token, patience or Patience(recipe))


def progress_line(row: dict[str, Any], steps: int) -> str:
    figures = {"reward": "reward", "staleness": "sample/staleness_mean", "seconds": "perf/step_s"}
    shown = "".join(f"  {label} {row[key]:.2f}" for label, key in figures.items() if row.get(key) is not None)
    return f"step {row['step']:>{len(str(steps))}}/{steps}{shown}"
