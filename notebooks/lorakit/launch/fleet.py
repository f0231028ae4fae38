"""Replicas on this machine with no trainer or proxy: for experiments, and for a script of your own."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorasync.sync.receiver import SECRET_ENV

from ..devices import require_card
from ..errors import InputError, RunError
from ..recipe import Recipe
from .processes import Processes, free_ports
from .services import TOKEN_ENV, Vllm, replica_services

VLLM_PYTHON_ENV = "LORASYNC_VLLM_PYTHON"
# Importing vLLM takes many seconds. Its CPU build goes with torch's, which has no CUDA or ROCm.
_ASK = "import importlib.util as u, torch; assert u.find_spec('vllm'); print(torch.version.cuda or torch.version.hip)"


class LocalReplicas:
    """`urls` are the replicas themselves, and `gateways` what a proxy should be given."""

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
    """Start the recipe's replicas and wait for them.

    The gateways' token is in the variable that TOKEN_ENV names, and the receivers' secret in SECRET_ENV's.
    """
    require_card(recipe.device)
    bucket, vllm = Path(bucket).resolve(), find_vllm(recipe)
    token = os.environ.setdefault(TOKEN_ENV, secrets.token_urlsafe())
    if recipe.transport == "direct":
        os.environ.setdefault(SECRET_ENV, secrets.token_urlsafe())
    with Processes(bucket / "logs") as processes:
        for service in replica_services(recipe, bucket, processes.scratch, free_ports(), vllm):
            processes.start(service)
        started = LocalReplicas(processes, token)
        started.wait()
        yield started


def find_vllm(recipe: Recipe) -> Vllm:
    if recipe.engine != "vllm" or recipe.replica_urls:
        return Vllm()
    python = os.environ.get(VLLM_PYTHON_ENV, sys.executable)
    try:
        found = subprocess.run([python, "-P", "-c", _ASK], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        cure = f"Install the [gpu] extra, or set {VLLM_PYTHON_ENV} to the Python of an environment that has it."
        raise InputError(f"engine=vllm, but {python} has no vLLM. {cure}") from None
    return Vllm(python, cpu_build=found.stdout.strip() == "None")
