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

from .. import events, runfolder
from ..devices import require_card
from ..errors import InputError, RunError
from ..recipe import Recipe
from ..runfolder import RunFolder
from ..stacks import stacks
from ..task.lengths import Say
from . import lock, resume
from .fleet import LocalReplicas, find_vllm
from .memory import check_room
from .patience import Patience
from .prepare import begin_attempt, carry_out
from .processes import Processes, Tail, free_ports
from .services import TOKEN_ENV, Folders, Vllm, local_plan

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
        self._events = Tail(processes.events)
        self._proxy_events = Tail(records / runfolder.SYNC, _size_of(records / runfolder.SYNC))
        self._trainer_log = processes.tail("trainer") if "trainer" in processes.services else None
        self._inode = records.stat().st_ino
        self._unread: deque[str] = deque()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while True:
            ended = self.processes.collect_ended()
            self._check_in_place()
            self._hear_the_trainer()
            self._hear_the_proxy()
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

    def _check_in_place(self) -> None:
        """The processes know the folder by its path."""
        if not self._records.exists() or self._records.stat().st_ino != self._inode:
            raise RunError(
                f"{self._records} was moved or deleted while its run was going on, so the run was ended. "
                "To resume it, give its new place as --out."
            )

    def _hear_the_trainer(self) -> None:
        if self.echo and not self._step and self._trainer_log:
            for line in self._trainer_log.new_lines():
                self._say("  | " + line.rpartition("\r")[2])  # of a progress bar, its last state
        for event, message in map(events.read, self._events.new_lines()):
            if event in ("error", "crash"):
                causes = self._errors if event == "error" else self._crashes
                if message not in causes:  # every rank may fail alike
                    causes.append(message)
                continue
            self._say(f"Warning: {message}" if event == "warning" else message)
            if event == "training":  # until then, the file may be an earlier attempt's
                self._metrics = Tail(self._records / runfolder.METRICS)
                self._patience.started()
            elif event == "evaluating":
                self._patience.evaluating()

    def _hear_the_proxy(self) -> None:
        """An event with a message is a warning. That our own replicas are still starting is no news."""
        for line in self._proxy_events.new_lines():
            with contextlib.suppress(json.JSONDecodeError):  # a full disk leaves broken lines
                event = json.loads(line)
                is_no_news = event.get("starting") and not self._step and self._has_a_replica()
                if "message" in event and not is_no_news:
                    self._say(f"Warning: {event['message']}")


@contextlib.contextmanager
def start(recipe: Recipe, out: str | Path, say: Say = print) -> Iterator[LocalRun]:
    """Start or resume a run. Leaving the block ends every process, whatever the reason."""
    if recipe.backend != "local":
        raise InputError("`start` runs on this machine, and this recipe has backend=jobs. Use `run`.")
    run = RunFolder(Path(out).resolve())
    with lock.only_user_of(run.path):
        decision = resume.decide(recipe, run, say)
        if decision.next is resume.Next.NOTHING:
            carry_out(decision, run, say)
            say(resume.ALREADY_FINISHED)
            with Processes(run.path / "logs") as none:
                yield LocalRun(run.path, none, say)
            return

        vllm = _check_this_machine(decision.recipe, say)
        carry_out(decision, run, say)
        folders = Folders(run.path, run.path, run.path, begin_attempt(run, say))
        with start_processes(run.recipe, folders, vllm, say) as running, lock.on_stop_request(run.path, running.stop):
            yield running


def _check_this_machine(recipe: Recipe, say: Say) -> Vllm:
    if recipe.device != "cpu" and (verdict := check_room(recipe, require_card(recipe.device))):
        say(verdict)
    if recipe.replica_urls:
        try:
            ProxyConfig(recipe.replica_urls, recipe.replica_token_env or None)
            secret_for(recipe.transport)
        except ValueError as error:
            raise InputError(f"replica_urls cannot be used: {error} `plan` shows how to start them.") from None
    return find_vllm(recipe)


def _size_of(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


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
