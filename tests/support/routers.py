"""Starts a simulated fleet behind one of the routers that the benchmarks compare."""

import contextlib
import json
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from lorakit.launch.processes import Processes, free_ports
from lorakit.launch.services import Service

from . import ROOT
from .commands import wait_for
from .fake_replica import write_adapter
from .simulated_fleet import VERSIONS

ROUTERS = ("prefix", "published", "round_robin", "vllm-router")


def healthy(url):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(url + "/health", timeout=5).status == 200


def load_versions(url, folder):
    for name in map("v{}".format, range(VERSIONS)):
        body = {"lora_name": name, "lora_path": write_adapter(folder / name)}
        urllib.request.urlopen(url + "/v1/load_lora_adapter", json.dumps(body).encode()).close()


@contextlib.contextmanager
def routed(router, replicas, python=sys.executable):
    """Gives the router's URL and process. `python` may be that of another checkout."""
    ports = free_ports()
    port, fleet = next(ports), [str(next(ports)) for _ in range(replicas)]
    urls = [f"http://127.0.0.1:{port}" for port in fleet]
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        command = [python, "-P", "-m", "lorasync.proxy", f"--routing={router}", f"--records={folder}"]
        command += [f"--replica={url}" for url in urls]
        if router == "vllm-router":
            command = [str(ROOT / ".venv-vllm/bin/vllm-router"), "--worker-urls", *urls, "--log-level", "error"]
            command += ["--policy", "cache_aware", "--cache-threshold", "0.8", "--balance-abs-threshold", "8"]
            command += ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--prometheus-port", str(next(ports))]
        processes.start(Service("fleet", "replica", [sys.executable, "-m", "support.simulated_fleet", *fleet]))
        wait_for(lambda: healthy(urls[-1]), timeout=30)
        processes.start(Service("router", "proxy", [*command, "--port", str(port)]))
        wait_for(lambda: healthy(f"http://127.0.0.1:{port}"), timeout=60)
        if router != "vllm-router":
            load_versions(f"http://127.0.0.1:{port}", Path(folder))
        time.sleep(0.5)
        yield f"http://127.0.0.1:{port}", psutil.Process(processes.running["router"].pid)
