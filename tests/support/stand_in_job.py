"""One Job of the stand-in: the submitted command, really run, behind a token-checking gateway.

These are substituted, and nothing else: host and port, the mount's root, the engine, the accelerate configuration, and
the two steps that need the image, which are the install and vLLM's parser. A test can have those two run for real, by
giving the hub a `pip_python` or a `vllm_python`.
"""

import asyncio
import contextlib
import json
import os
import re
import secrets
import signal
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil
from aiohttp import web

from lorakit.local.bucket import LateBucket
from lorakit.local.gateway import Gateway

ENDED = ("COMPLETED", "ERROR", "CANCELED")


class ImpatientGateway(Gateway):
    """Cuts a request that is silent for `limit_s`."""

    limit_s = None

    async def _handle(self, request):
        try:
            return await asyncio.wait_for(super()._handle(request), self.limit_s)
        except TimeoutError:
            return web.Response(status=504, text="Gateway Timeout")


class Job:
    def __init__(self, hub, request):
        self.hub, self.request, self.id = hub, request, secrets.token_hex(12)
        self.name = request["labels"].get("lorasync-job")
        self.stage, self.message, self.urls, self.process = "SCHEDULING", None, [], None
        self.created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        self.folder = hub.folder / "jobs" / self.id
        self.folder.mkdir(parents=True)
        self.log, self.mount = self.folder / "log", self.folder / "lora"  # removing that link breaks the mount
        self.log.touch()
        self.cancelled = False

    def describe(self):
        status = {"stage": self.stage, "message": self.message, "exposeUrls": self.urls or None}
        public = {key: self.request.get(key) for key in ("labels", "flavor", "volumes")}
        owner = {"id": "1", "name": self.hub.user, "type": "user"}
        return {"id": self.id, "owner": owner, "status": status, "createdAt": self.created, **public}

    def processes(self):
        """Everything in this Job's container."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("JOB_ID") == self.id and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self):
        """As a preemption does: everything at once."""
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _substituted(self, mount, port):
        command = self.request["command"]
        if self.name.partition("-")[0] in self.hub.idle:
            return ["sleep", "3600"]
        if self.name.partition("-")[0] in self.hub.skipped:
            return ["echo", f"{self.name} had nothing to do"]
        if "vllm" in command:
            start = command.index("vllm")
            words = re.sub(r" --(gpu-memory-utilization|dtype) \S+", "", " ".join(command[start + 2 :])).split()
            command = [*command[:start], sys.executable, "-m", "lorakit.local.engine", "--model", *words]
        command = [{"0.0.0.0": "127.0.0.1", "8000": str(port)}.get(word, word) for word in command]
        command = [re.sub(r"(^| )/lora/", rf"\1{mount}/", word) for word in command]
        script = command[-1]
        for old, new in self.hub.rewrites.items():
            script = script.replace(old, new)
        if self.hub.pip_python:
            script = script.replace("python3 -m pip", f"{self.hub.pip_python} -m pip")
        else:
            script = script.replace("python3 -m pip list", "echo torch")
            script = re.sub(r"python3 -m pip install [^>]* --requirement", "test -s", script)
        script = re.sub(r"python3(?= \S+/vllm_parser.py)", self.hub.vllm_python or "true", script)
        if found := re.search(r"--accelerate-config (\S+)", script):
            ranks = json.loads(Path(found[1]).read_text())["num_processes"]
            # MULTI_GPU only makes accelerate start several ranks; finding no GPU, they use the CPU.
            config = {"compute_environment": "LOCAL_MACHINE", "num_processes": ranks, "use_cpu": False}
            config |= {"distributed_type": "MULTI_GPU" if ranks > 1 else "NO", "mixed_precision": "no"}
            (self.folder / "cpu.json").write_text(json.dumps(config))
            script = script.replace(found[1], str(self.folder / "cpu.json"))
        return [*command[:-1], script]

    async def run(self):
        await asyncio.sleep(0.2)
        deadline = time.monotonic() + self.request.get("schedulingTimeoutSeconds", 86_400)
        while self.name in self.hub.no_hardware_for and not self.cancelled and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self.cancelled or self.name in self.hub.no_hardware_for:
            self.stage = "CANCELED" if self.cancelled else "ERROR"
            return
        mount, port = self.mount, next(self.hub.ports)
        mount.symlink_to(self.hub.bucket_folder(self.request["volumes"][0]["source"]))
        async with contextlib.AsyncExitStack() as stack:
            if self.request.get("expose"):
                late = LateBucket(mount, self.folder / "mirror", lag_s=0.2, miss_s=0.1, own_disk=self.folder)
                gateway = ImpatientGateway(f"http://127.0.0.1:{port}", self.hub.token, late)
                gateway.limit_s = self.hub.gateway_limit_s
                gateway.faults = self.hub.gateway_faults
                self.urls = [(await stack.enter_async_context(gateway)).url]
            self.command = self._substituted(mount, port)
            await self._execute(self.command, mount)

    async def _execute(self, command, mount):
        env = {key: value for key, value in self.hub.env.items() if key != "HF_TOKEN"}  # a Job is given no token
        env |= {
            "PATH": f"{Path(self.hub.job_python).parent}:{os.defpath}",
            "TMPDIR": str(self.folder),
            "JOB_ID": self.id,
        }
        env |= {"OMP_NUM_THREADS": "1", **self.request["environment"], **self.request.get("secrets", {})}
        if "PYTHONPATH" in env:
            env["PYTHONPATH"] = re.sub("^/lora", str(mount), env["PYTHONPATH"])
        with self.log.open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                *command, env=env, cwd=self.folder, stdout=log, stderr=log, start_new_session=True
            )
        self.stage, started, asked = "RUNNING", time.monotonic(), None
        while self.process.returncode is None and not (asked and time.monotonic() > asked + 60):
            timed_out = (time.monotonic() - started) * self.hub.clock_speed > self.request.get("timeoutSeconds", 1800)
            if not asked and (self.cancelled or timed_out):
                asked, self.message = time.monotonic(), None if self.cancelled else "Job timeout"
                with contextlib.suppress(ProcessLookupError):
                    self.process.send_signal(signal.SIGTERM)
            await asyncio.sleep(0.05)
        self.kill()
        failed = await self.process.wait() or self.message
        self.stage = "CANCELED" if asked and not self.message else "ERROR" if failed else "COMPLETED"
