"""A replica with no model: vLLM's routes and their pitfalls, and replies that say which weights answered.

The project's tests/real_vllm/test_contract.py holds it to real vLLM's behaviour, wherever that needs no model.
"""

import asyncio
import contextlib
import json
import re
import shutil
import threading
from pathlib import Path

from aiohttp import web

from lorasync.sync.receiver import ROUTE, Receiver

from .files import CONFIG, WEIGHTS, read_effect, read_folder


async def serve(handler, port=0):
    """Gives the runner and its URL."""
    app = web.Application(client_max_size=64 << 20)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.001)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    return runner, f"http://127.0.0.1:{runner.addresses[0][1]}"


def error(status, message, param=None):
    return web.json_response({"error": {"message": message, "param": param, "code": status}}, status=status)


def clients_name(model):
    return re.sub(r"-[0-9a-f]{12}$", "", model)


class FakeReplica:
    def __init__(self, seed=0, receives=False, **settings):
        self.receives, self.receiver = receives, None
        self.settings = {
            "model": "base",
            "version": "0.27.1",
            "max_model_len": 4096,
            "seed": seed,
            "dtype": "torch.float32",
            "logprobs_mode": "processed_logprobs",
            "max_loras": 6,
            "max_cpu_loras": 24,
            "max_lora_rank": 1,
            "block_size": 16,
            "data_parallel_size": 1,
            "hf_token": "hf_from_the_command_line",
        } | settings
        self.port = 0
        self.mount = None  # a LateMount
        self.at_work = set()  # a gateway's calls, which end when it stops
        self.calls = []  # (path with query, headers, body), health checks excepted
        self.hold = False  # rollouts stay open, and tokens keep coming
        self.stuck = False  # the engine does nothing, and /health stays 200
        self.ignores_adapters = False
        self.leaks_into_base = 0
        self.rounding = 0  # shifts every answer, with an adapter or without
        self.finish_reason = "stop"
        self.loads_while_running = 0
        self.lora_routes = True
        self.read_s = 0  # how long a load takes. As in vLLM, no token comes meanwhile
        self.reading = 0
        self.open = self.times_paused = self.times_aborted = self.aborted = self.tokens = 0

    async def start(self):
        self.adapters, self.cache, self.paused, self.tokens = {}, {}, False, 0
        self.receiver = Receiver(app=None) if self.receives else None
        self._runner, self.url = await serve(self._handle, self.port)
        self.port = self._runner.addresses[0][1]
        self.alive = True
        return self

    async def stop(self):
        if self.alive:
            self.alive = False
            for work in self.at_work:
                work.cancel()
            await self._runner.cleanup()
            if self.receiver:
                shutil.rmtree(self.receiver.store.folder, ignore_errors=True)

    @property
    def held(self):
        """Each adapter's folder and effect, by the name that the proxy's client gave it."""
        return {clients_name(name): adapter for name, adapter in self.adapters.items()}

    def on_disk(self):
        return {str(folder) for folder in self.receiver.store.folder.iterdir()}

    def loaded_from(self):
        return {folder for folder, _ in self.adapters.values()}

    def posts(self, prefix):
        return [call for call in self.calls if call[0].startswith(prefix)]

    async def _handle(self, request):
        return await self.answer(request, await request.read())

    async def answer(self, request, raw):
        if self.receiver and request.path.startswith(ROUTE):
            return await self._receive(request, raw)
        if request.method == "GET":
            return self._describe(request.path)
        self.calls.append((request.raw_path, request.headers, raw))
        body = json.loads(raw or "{}")
        if request.path.endswith(("completions", "generate")):
            return await self.complete(request, body)
        while self.stuck:
            await asyncio.sleep(0.01)
        match request.path:
            case "/v1/load_lora_adapter" if self.lora_routes:
                self.loads_while_running += not self.paused
                await self._read()
                return self._load(body["lora_name"], Path(body["lora_path"]))
            case "/v1/unload_lora_adapter" if self.lora_routes:
                known = self.adapters.pop(body["lora_name"], None)
                return web.Response(text="Success") if known else error(404, "The lora adapter cannot be found.")
            case "/pause" | "/resume":
                self.paused = request.path == "/pause"
                self.times_paused += self.paused
                self.times_aborted += self.paused and request.query.get("mode", "abort") == "abort"
                return web.json_response({"status": "paused" if self.paused else "resumed"})
            case "/reset_prefix_cache":
                success = not self.open or request.query.get("reset_running_requests") == "true"
                if success:
                    self.cache.clear()
                return web.json_response({"success": success})
        return web.json_response({"detail": "Not Found"}, status=404)

    async def _receive(self, request, raw):
        """Calls the real receiver, as vLLM's ASGI server would."""
        to_read, sent = asyncio.Queue(), asyncio.Queue()
        to_read.put_nowait({"type": "http.request", "body": raw})
        scope = {"type": "http", "method": request.method, "path": request.path}
        scope["query_string"] = request.rel_url.raw_query_string.encode()
        scope["headers"] = [(name.lower(), value) for name, value in request.raw_headers]
        await self.receiver(scope, to_read.get, sent.put)
        return web.Response(status=sent.get_nowait()["status"], body=sent.get_nowait()["body"])

    def _describe(self, path):
        s = self.settings
        self.tokens += bool(self.open and not (self.stuck or self.paused or self.reading))
        match path:
            case "/health" | "/openapi.json":
                return web.json_response({})
            case "/version":
                return web.json_response({"version": s["version"]})
            case "/is_paused":
                return web.json_response({"is_paused": self.paused})
            case "/server_info" if s.get("dev_mode", True):
                config = {"model_config": s, "cache_config": s, "parallel_config": s}
                config["lora_config"] = s if s.get("enable_lora", True) else None
                kept = {k: v and {x: y for x, y in v.items() if x != "hf_token"} for k, v in config.items()}
                return web.json_response({"vllm_config": kept | {"model_config": s}, "vllm_env": {"SECRET": "x"}})
            case "/v1/models":
                cards = [{"id": s["model"], "root": s["model"], "parent": None, "max_model_len": s["max_model_len"]}]
                cards += [
                    {"id": n, "root": p, "parent": s["model"], "max_model_len": None}
                    for n, (p, _) in self.adapters.items()
                ]
                return web.json_response({"data": cards})
            case "/metrics":
                samples = {
                    "num_requests_running": self.open,
                    "num_requests_waiting": 0,
                    "kv_cache_usage_perc": 0.25,
                    "prompt_tokens_total": 0,
                    "generation_tokens_total": self.tokens,
                    "num_preemptions_total": 0,
                }
                lines = [f'vllm:{name}{{engine="0"}} {value}\n' for name, value in samples.items()]
                return web.Response(text="".join(lines) + 'vllm:cache_config_info{kv_cache_size_tokens="1000"} 1\n')
        return web.json_response({"detail": "Not Found"}, status=404)

    async def _read(self):
        self.reading += 1
        try:
            await asyncio.sleep(self.read_s)
        finally:
            self.reading -= 1

    def _load(self, name, folder):
        if name in self.adapters:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        files = self.mount.read_folder(folder) if self.mount else read_folder(folder)
        if CONFIG not in files:
            return error(404, f"No adapter found for {folder}")
        try:
            rank, limit = json.loads(files[CONFIG])["r"], self.settings["max_lora_rank"]
            if rank > limit:
                return error(500, f"LoRA rank {rank} is greater than max_lora_rank {limit}.")
            if WEIGHTS not in files:
                return error(500, f"{folder} doesn't contain tensors")
            self.adapters[name] = str(folder), read_effect(files[WEIGHTS])
        except ValueError as damage:
            return error(500, str(damage))
        return web.Response(text="Success")

    async def complete(self, request, body):
        name = body.get("model") or self.settings["model"]
        if name != self.settings["model"] and name not in self.adapters:
            return error(404, f"The model `{name}` does not exist.", "model")
        if body.get("max_tokens", 1) > 4096:
            return error(400, "This model's maximum context length is 4096 tokens.")
        if (body.get("logprobs") or 0) > self.settings.get("max_logprobs", 20):
            return error(400, "Requested sample logprobs is greater than max allowed.")
        if body.get("user") == "poison":
            return error(500, "This request breaks any replica.")
        effect = self.adapters[name][1] if name in self.adapters and not self.ignores_adapters else 0
        effect = effect if name in self.adapters else self.leaks_into_base
        is_rollout = body.get("max_tokens") != 1
        times_aborted = self.times_aborted
        steps = body["max_tokens"] if body.get("ignore_eos") else 0
        self.open += 1
        try:
            if body.get("stream"):
                stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
                await stream.prepare(request)
                await stream.write(b"data: first\n\n")
            while self.stuck or self.paused or self.reading or (self.hold and is_rollout) or steps > 0:
                if self.times_aborted != times_aborted:
                    break
                steps -= not self.paused
                self.cache.setdefault(name, effect)
                await asyncio.sleep(0.01 if self.open < 100 else 0.2)
        except asyncio.CancelledError:
            self.aborted += 1
            raise
        finally:
            self.open -= 1
        self.tokens += 1
        choice = {
            "finish_reason": self.finish_reason if self.times_aborted == times_aborted else "abort",
            "token_ids": [7] * body.get("max_tokens", 5),
            "logprobs": {"top_logprobs": [{"token_id:7": -2.0 + effect + self.rounding}]},
        }
        if body.get("stream"):
            await stream.write(b"data: [DONE]\n\n")
            return stream
        return web.json_response(
            {
                "model": name,
                "weights": effect,
                "cache_from": self.cache.setdefault(name, effect),
                "choices": [choice],
                "usage": {"prompt_tokens": 40, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 32}},
            }
        )


@contextlib.contextmanager
def on_a_thread(replica):
    """For blocking tests, and for a replica that outlives one test's event loop."""
    loop = asyncio.new_event_loop()
    loop.run_until_complete(replica.start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield replica
    finally:
        asyncio.run_coroutine_threadsafe(replica.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
