"""A loopback stand-in for the Jobs and bucket API. It enforces the documented rules and really runs the Jobs."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import sysconfig
import threading
import time
import venv

from aiohttp import web

from lorakit.launch.jobs.cost import PRICES
from lorakit.launch.processes import free_ports
from lorakit.runfolder import RunFolder

from .stand_in_job import ENDED, Job
from .stand_in_kernel import kernel_routes
from .stand_in_xet import Xet

COMMIT = "1" * 40


def broken_rule(job, buckets):
    variables = job["environment"] | job.get("secrets", {})
    rules = {
        "values must be strings": all(isinstance(value, str) for value in variables.values()),
        "bad variable name": all(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]+", name) for name in variables),
        "empty command item": job["command"] and all(job["command"]),
        "bad label": all(
            re.fullmatch(r"[A-Za-z0-9_-]{1,100}", text) for pair in job["labels"].items() for text in pair
        ),
        "too many ports": len(job.get("expose", {}).get("ports", [])) <= 20,
        "unknown flavor": job["flavor"] in PRICES,
        "bad scheduling timeout": 5 <= job.get("schedulingTimeoutSeconds", 5) <= 86_400,
        "no such bucket": all(v["type"] == "bucket" and v["source"] in buckets for v in job.get("volumes", [])),
    }
    return next((rule for rule, kept in rules.items() if not kept), None)


def python_without_our_packages(folder):
    """As in a Job's image. A folder that a .pth file names is searched, but its own .pth files are not run."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return str(folder / "bin/python")


class StandInHub:
    user, token = "tester", "hf_" + "stand-in-token"

    def __init__(self, folder):
        self.folder, self.ports = folder, free_ports()
        self.jobs, self.buckets, self.requests = [], {}, []
        self.role, self.price_factor, self.clock_speed, self.executes = "write", 1, 1, True
        self.on_submit = {}  # a Job's name -> refuse, drop, lose_reply, late or hang
        self.no_hardware_for = set()
        self.failures = {}  # the end of a path -> how many more times it answers 503
        self.limited_until = 0  # every call gets a 429 until this moment of time.monotonic()
        self.idle = set()  # kinds of Job that only sleep: trainer, replica, rehearsal
        self.skipped = set()  # and those that end at once, with code 0
        self.rewrites = {}  # text in a Job's script -> what is run in its place
        self.job_python, self.pip_python, self.vllm_python = python_without_our_packages(folder / "python"), None, None
        self.gateway_limit_s, self.gateway_faults = None, []
        self.availability = {}
        self.models = {}  # a Hub name -> the folder that is served under it
        self.namespace = self.user  # the only one that the token may use
        self.not_uploaded = set()  # paths that a mount has failed to upload
        self.uploaded = []  # paths that came through the API
        self._xet = Xet(folder / "xet")

    def __enter__(self):
        self._loop, self._tasks = asyncio.new_event_loop(), []
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        self.env = os.environ | {"HF_ENDPOINT": self.url, "HF_TOKEN": self.token, "HF_HOME": str(self.folder / "home")}
        self.env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def job(self, name):
        return next((job for job in reversed(self.jobs) if job.name == name), None)

    def running(self):
        return [job.name for job in self.jobs if job.stage not in ENDED]

    def bucket_folder(self, bucket="tester/lorasync"):
        return self.folder / "buckets" / bucket

    def run_folder(self, out):
        """Where the bucket has the run of this local folder."""
        return self.bucket_folder() / "runs" / RunFolder(out).id

    async def _start(self):
        app = web.Application(middlewares=[self._guard], client_max_size=1 << 30)
        bucket = "/{bucket:[^/]+/[^/]+}"
        app.add_routes(
            [
                web.get("/api/whoami-v2", self._whoami),
                web.get("/api/jobs/hardware", self._hardware),
                web.post("/api/jobs/{ns}", self._submit),
                web.get("/api/jobs/{ns}", self._list),
                web.get("/api/jobs/{ns}/{id}", self._inspect),
                web.post("/api/jobs/{ns}/{id}/cancel", self._cancel),
                web.get("/api/jobs/{ns}/{id}/logs", self._logs),
                web.route("*", "/api/buckets" + bucket, self._bucket),
                web.get("/api/buckets" + bucket + "/tree/{prefix:.*}", self._tree),
                web.post("/api/buckets" + bucket + "/paths-info", self._paths_info),
                web.post("/api/buckets" + bucket + "/batch", self._batch),
                web.get("/api/buckets" + bucket + "/xet-{access}-token", self._xet_token),
                web.head("/buckets" + bucket + "/resolve/{path:.*}", self._resolve),
                *kernel_routes(),
                web.get("/{model:[^/]+/[^/]+}/resolve/{revision}/{file:.*}", self._model_file),
                web.get("/api/models/{model:[^/]+/[^/]+}", self._model_info),
                web.get("/api/models/{model:[^/]+/[^/]+}/tree/{rest:.*}", self._no_entry),
            ]
        )
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _stop(self):
        await self._runner.cleanup()
        for job in self.jobs:
            job.cancelled = True
            job.kill()
        await asyncio.gather(*self._tasks)

    @web.middleware
    async def _guard(self, request, handler):
        self.requests.append((request.method, request.path))
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.json_response({"error": "Invalid credentials"}, status=401)
        if request.match_info.get("ns", self.namespace) != self.namespace:
            return web.json_response({"error": "Forbidden"}, status=403)
        if (left := self.limited_until - time.monotonic()) > 0:
            return web.Response(status=429, headers={"RateLimit": f'"api";r=0;t={int(left) + 1}'})
        for ending, times in self.failures.items():
            if times and request.path.endswith(ending):
                self.failures[ending] -= 1
                return web.Response(status=503)
        return await handler(request)

    async def _whoami(self, _):
        return web.json_response({"name": self.user, "auth": {"accessToken": {"role": self.role}}})

    async def _hardware(self, _):
        rows = []
        for name, price in PRICES.items():
            micro = round(price * self.price_factor / 60 * 1e6)
            cost = {"unitCostMicroUSD": micro, "unitCostUSD": micro / 1e6, "unitLabel": "minute"}
            cost["availability"] = self.availability.get(name, "available")
            rows.append({"name": name, "prettyName": name, "cpu": "2 vCPU", "ram": "16 GB", **cost})
        return web.json_response(rows)

    def _create(self, body):
        self.jobs.append(job := Job(self, body))
        if self.executes:
            self._tasks.append(asyncio.create_task(job.run()))
        return job

    async def _submit(self, request):
        body = await request.json()
        if rule := broken_rule(body, self.buckets):
            return web.json_response({"error": rule}, status=400)
        match self.on_submit.get(body["labels"].get("lorasync-job")):
            case None:
                return web.json_response(self._create(body).describe())
            case "refuse":
                return web.json_response({"error": "Your credit is used up"}, status=402)
            case "lose_reply":
                self._create(body)
            case "late":
                self.start_late_job = lambda: self._loop.call_soon_threadsafe(self._create, body)
            case "hang":
                self._create(body)
                await asyncio.Event().wait()
        return web.Response(status=502)

    def _job(self, request):
        return next(job for job in self.jobs if job.id == request.match_info["id"])

    async def _list(self, request):
        wanted = dict(label.split("=", 1) for label in request.query.getall("label", []))
        return web.json_response(
            [j.describe() for j in self.jobs[::-1] if wanted.items() <= j.request["labels"].items()]
        )

    async def _inspect(self, request):
        return web.json_response(self._job(request).describe())

    async def _cancel(self, request):
        if self._job(request).stage in ENDED:
            return web.json_response({"error": "The Job has ended"}, status=409)
        self._job(request).cancelled = True
        return web.json_response({})

    async def _logs(self, request):
        """What there is so far, and then the stream drops, as long ones do."""
        lines = self._job(request).log.read_text().split("\n")[:-1]
        events = [f"data: {json.dumps({'data': line, 'timestamp': self._job(request).created})}\n\n" for line in lines]
        return web.Response(text="".join(events), content_type="text/event-stream")

    async def _bucket(self, request):
        name = request.match_info["bucket"]
        if request.method == "POST":
            status = 409 if name in self.buckets else 200
            self.buckets.setdefault(name, (await request.json()).get("visibility") == "private")
            self.bucket_folder(name).mkdir(parents=True, exist_ok=True)
            return web.json_response({"url": f"{self.url}/buckets/{name}"}, status=status)
        self._root(request)
        about = {"createdAt": "2026-01-01T00:00:00.000Z", "size": 0, "totalFiles": 0}
        return web.json_response({"id": name, "private": self.buckets[name], **about})

    def _root(self, request):
        if request.match_info["bucket"] not in self.buckets:
            raise web.HTTPNotFound
        return self.bucket_folder(request.match_info["bucket"])

    def _entries(self, root, paths, hash_of):
        paths = [path for path in paths if (root / path).is_file() and path not in self.not_uploaded]
        contents = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # a trainer may be at work in the folder
                contents[path] = (root / path).read_bytes()
        found = zip(contents.items(), hash_of(list(contents.values())), strict=True)
        return web.json_response([{"type": "file", "path": p, "size": len(c), "xetHash": h} for (p, c), h in found])

    async def _tree(self, request):
        root = self._root(request)
        paths = (file.relative_to(root).as_posix() for file in root.rglob("*"))
        wanted = [path for path in paths if path.startswith(request.match_info["prefix"])]
        return self._entries(root, wanted, lambda contents: ["0" * 64] * len(contents))

    async def _paths_info(self, request):
        return self._entries(self._root(request), (await request.json())["paths"], self._xet.offer)

    async def _xet_token(self, request):
        store = self._xet.store_to_write() if request.match_info["access"] == "write" else self._xet.store_to_read()
        return web.json_response({"accessToken": "xet", "exp": int(time.time()) + 3600, "casUrl": store})

    async def _resolve(self, request):
        route = f"{self.url}/api/buckets/{request.match_info['bucket']}/xet-read-token"
        size = (self._root(request) / request.match_info["path"]).stat().st_size
        return web.Response(headers={"X-Xet-Hash": "0" * 64, "X-Xet-Refresh-Route": route, "X-Linked-Size": str(size)})

    async def _batch(self, request):
        root, operations = self._root(request), list(map(json.loads, (await request.text()).splitlines()))
        added = {each["path"]: each["xetHash"] for each in operations if each["type"] == "addFile"}
        self._xet.take({root / path: xet_hash for path, xet_hash in added.items()})
        self.not_uploaded -= added.keys()
        self.uploaded += added
        for file in (root / each["path"] for each in operations if each["type"] == "deleteFile"):
            file.unlink(missing_ok=True)
            for folder in file.parents:  # a bucket has no empty folders
                if folder == root or any(folder.iterdir()):
                    break
                folder.rmdir()
        return web.json_response({"success": True, "failed": []})

    async def _no_entry(self, _):
        return web.Response(status=404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    async def _model_info(self, request):
        return web.json_response({"id": request.match_info["model"], "sha": COMMIT})

    async def _model_file(self, request):
        folder, name = self.models.get(request.match_info["model"]), request.match_info["file"]
        if not folder or not (folder / name).is_file():
            return await self._no_entry(request)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(name.encode()).hexdigest()}
        return web.Response(body=(folder / name).read_bytes(), headers=headers)
