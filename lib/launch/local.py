"""The process backend: a whole run, or just its replicas, on this machine."""

import contextlib
import fcntl
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError, RunError
from .prepare import begin_attempt, prepare
from .processes import Processes, free_ports
from .recipe import Recipe
from .services import TOKEN_ENV, Vllm, local_plan, replica_services

SYNC_ENABLED = "Adapter-only vLLM sync enabled"
VLLM_PYTHON_ENV = "LORASYNC_VLLM_PYTHON"

Say = Callable[[str], object]


class LocalRun:
    """A run in progress. Iterating gives each step's metrics and ends with the training."""

    def __init__(self, out: Path, processes: Processes, say: Say) -> None:
        self.out, self.processes, self._say = out, processes, say
        self._step = 0
        self._training = False
        self._proxy_lines = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while True:
            over = self._check_processes()
            self._pass_on_logs()
            if self._training:  # until then, the file may be an earlier attempt's
                for row in runfolder.read_rows(self.out / runfolder.METRICS):
                    if row["step"] > self._step:
                        self._step = row["step"]
                        yield row
            if over:
                return
            time.sleep(0.5)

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
            # Replicas that are still starting are no news.
            if " WARNING " in line and (self._step or "is not in use" not in line):
                self._say("Warning: " + line.partition(" WARNING ")[2])
        self._proxy_lines = len(lines)


@contextlib.contextmanager
def start(recipe: Recipe, out: str | Path, say: Say = print) -> Iterator[LocalRun]:
    """Start or resume a run. Leaving the block ends every process, whatever the reason."""
    out = Path(out).resolve()
    vllm = find_vllm(recipe)
    problems = prepare(recipe, out)["problems"]
    with _only_user_of(out), tempfile.TemporaryDirectory(prefix="lorasync-") as mirrors:
        say(f"{problems['kept']:,} problems; {problems['too_long']:,} left out as too long for the context.")
        if checkpoint := runfolder.last_checkpoint(out):
            say(f"Resuming from {checkpoint.name}.")
        begin_attempt(out)
        with Processes(out / "logs", {TOKEN_ENV: secrets.token_urlsafe()}) as processes:
            for service in local_plan(recipe, out, Path(mirrors), free_ports(), vllm):
                processes.start(service)
            yield LocalRun(out, processes, say)


class LocalReplicas:
    """Replicas behind their gateways, with no trainer or proxy: for experiments, and for a script of your own."""

    def __init__(self, processes: Processes, token: str) -> None:
        self.processes, self._token = processes, token
        services = processes.services.values()
        self.urls = [str(service.url) for service in services if service.role == "replica"]
        self.gateways = [str(service.url) for service in services if service.role == "gateway"]

    def kill(self, index: int) -> None:
        self.processes.stop(f"replica-{index}")

    def restart(self, index: int) -> None:
        """Start a killed replica again, empty, on the same port. Does not wait for it."""
        self.processes.start(self.processes.services[f"replica-{index}"])

    def inject(self, index: int, *faults: dict[str, Any]) -> None:
        """Replace the faults of one gateway. See `local.gateway.Fault`."""
        self._open(f"{self.gateways[index]}/_faults", json.dumps(faults).encode())

    def wait(self, timeout_s: float = 600) -> None:
        deadline = time.monotonic() + timeout_s
        for url in self.gateways:
            while True:
                if ended := self.processes.collect_ended():
                    raise RunError("\n".join(self.processes.obituary(name, code) for name, code in ended.items()))
                if time.monotonic() > deadline:
                    raise RunError(f"The replicas did not start in {timeout_s:g} s. See {self.processes.logs}.")
                with contextlib.suppress(OSError):
                    self._open(f"{url}/health")
                    break
                time.sleep(0.2)

    def _open(self, url: str, data: bytes | None = None) -> None:
        request = urllib.request.Request(url, data, {"Authorization": f"Bearer {self._token}"})
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5).close()


@contextlib.contextmanager
def replicas(recipe: Recipe, bucket: str | Path) -> Iterator[LocalReplicas]:
    """Start the recipe's replicas and wait for them. The gateways' token is in the variable that TOKEN_ENV names."""
    bucket, vllm = Path(bucket).resolve(), find_vllm(recipe)
    token = os.environ.setdefault(TOKEN_ENV, secrets.token_urlsafe())
    with tempfile.TemporaryDirectory(prefix="lorasync-") as mirrors, Processes(bucket / "logs") as processes:
        for service in replica_services(recipe, bucket, Path(mirrors), free_ports(), vllm):
            processes.start(service)
        started = LocalReplicas(processes, token)
        started.wait()
        yield started


def find_vllm(recipe: Recipe) -> Vllm:
    if recipe.engine != "vllm":
        return Vllm()
    python = os.environ.get(VLLM_PYTHON_ENV, sys.executable)
    # Importing vLLM takes many seconds. Its CPU build goes with torch's, which has no CUDA or ROCm.
    ask = (
        "import importlib.util as u, torch; assert u.find_spec('vllm'); print(torch.version.cuda or torch.version.hip)"
    )
    try:
        found = subprocess.run([python, "-P", "-c", ask], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise InputError(
            f"engine=vllm, but {python} has no vLLM. Install the [gpu] extra, or set {VLLM_PYTHON_ENV} to the Python "
            "of an environment that has it."
        ) from None
    return Vllm(python, cpu_build=found.stdout.strip() == "None")


@contextlib.contextmanager
def _only_user_of(out: Path) -> Iterator[None]:
    with (out / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is using {out}.") from None
        yield
