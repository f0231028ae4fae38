"""Runs with bfloat16 replicas and no policy check, healthy or with a replica 1 that serves other weights.

Stores what the trainer logs for each replica. Name cases to make only those again; all of them take 40 minutes.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from lorakit.launch import load_recipe
from lorakit.launch.fleet import LocalReplicas
from lorakit.launch.processes import Processes, free_ports
from lorakit.launch.services import TOKEN_ENV, Vllm, replica_services
from lorakit.local.gateway import Fault, Gateway
from support import ROOT
from support.results import columns, save

# `frozen_at` is the last step whose adapter replica 1 really reads, and 0 stands for the base model.
CASES = {
    **{f"base model, seed {seed}": {"frozen_at": 0, "seed": seed, "steps": 24} for seed in range(3)},
    **{f"frozen at step 4, seed {seed}": {"frozen_at": 4, "seed": seed, "steps": 24} for seed in range(3)},
    "frozen at step 40": {"frozen_at": 40, "steps": 72},
    "base model at 4e-5": {"frozen_at": 0, "steps": 150, "learning_rate": 4e-5},
    **{f"healthy, seed {seed}": {"seed": seed, "steps": 500} for seed in range(3)},
    # Many short runs show how often the rule errs.
    **{f"healthy and short, seed {seed}": {"seed": seed, "steps": 60} for seed in range(3, 13)},
}
LOGGED = [f"{name}/replica_{index}" for name in ("kl", "shift", "doubt", "staleness") for index in (0, 1)]


class FrozenMount:
    """From some version on, shows that version's files in every new adapter's folder."""

    def __init__(self, bucket, mirror, last_version):
        self.bucket, self.mirror, self.last_version = bucket, mirror, last_version
        self.frozen = None

    def look(self, path):
        copy = self.mirror / Path(path).relative_to(self.bucket)
        if not copy.exists():
            shutil.copytree(self.frozen or path, copy)
        if re.search(rf"-v{self.last_version}\b", copy.name):  # a private name goes on after the number
            self.frozen = copy
        return copy


async def train(out, mirror, engines, token, frozen_at, settings):
    async with contextlib.AsyncExitStack() as stack:
        honest, other = [await stack.enter_async_context(Gateway(url, token)) for url in engines]
        if frozen_at == 0:
            other.faults.append(Fault("base_model", "/v1/completions"))
        elif frozen_at:  # v1 is the untrained adapter
            other.bucket = FrozenMount(out, mirror, 1 + frozen_at // load_recipe().sync_every)
        settings |= {"replica_urls": f"{honest.url},{other.url}", "replica_token_env": TOKEN_ENV}
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        command = [sys.executable, "-m", "lorasync", "run", "laptop", "--out", out, "--set=policy_check=false", *flags]
        launcher = await asyncio.create_subprocess_exec(*command)
        assert await launcher.wait() == 0
        if frozen_at:
            assert other.bucket.frozen, "the fault never began"


def one(frozen_at=None, **settings):
    token = os.environ.setdefault(TOKEN_ENV, secrets.token_urlsafe())
    with tempfile.TemporaryDirectory() as name, Processes(Path(name, "logs")) as processes:
        out, mirror = Path(name, "run").resolve(), Path(name, "mirror").resolve()
        for service in replica_services(load_recipe(**settings), out, mirror, free_ports(), Vllm()):
            if service.role == "replica":
                processes.start(dataclasses.replace(service, command=[*service.command, "--dtype", "bfloat16"]))
        asyncio.run(train(out, mirror, LocalReplicas(processes, token).urls, token, frozen_at, settings))
        return columns(out, "reward", "kl", *LOGGED)


if __name__ == "__main__":
    stored, chosen = ROOT / "data/runs/replica-kl.json", tuple(sys.argv[1:] or [""])
    del sys.argv[1:]  # the stored command is the one that makes them all
    for case in (case for case in CASES if case.startswith(chosen)):
        made = {case: CASES[case] | {"metrics": one(**CASES[case])}}
        runs = (json.loads(stored.read_text()) if stored.exists() else {}) | made
        save("replica-kl", {name: runs[name] for name in CASES if name in runs})
