"""The engine's HTTP routes, with vLLM 0.27.1's status codes and error texts."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from lorasync.proxy.routes import from_a_web_page
from lorasync.sync.checks import LOOPBACK

from .adapters import Adapter
from .core import Engine
from .driver import Driver
from .protocol import Completion

COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits", "num_preemptions")


class _Lora(msgspec.Struct):
    lora_name: str
    lora_path: str = ""
    load_inplace: bool = False


def _error(status: int, kind: str, message: str, param: str | None = None) -> web.Response:
    error = {"message": message, "type": kind, "param": param, "code": status}
    return web.json_response({"error": error}, status=status)


def _flag(request: web.Request, name: str, default: bool) -> bool:
    return request.query.get(name, str(default)).lower() in ("true", "1")


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return web.json_response({"detail": "Not Found"}, status=404)
    except ValueError as error:
        return _error(400, "BadRequestError", str(error))


def _no_web_pages(host: str) -> Middleware:
    """A server that listens beyond loopback has names of its own, so there only an Origin gives a page away."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = from_a_web_page(request)
        if refusal and (host in LOOPBACK or "Origin" in request.headers):
            return _error(403, "Forbidden", refusal)
        return await handler(request)

    return middleware


class Server:
    """The routes of one engine. `app` is the aiohttp application, and `driver.run()` makes the tokens."""

    def __init__(self, engine: Engine, middlewares: Sequence[Middleware] = ()) -> None:
        self.engine, self.driver = engine, Driver(engine)
        self.name = engine.config.served_model_name or engine.config.model
        self.adapters: dict[str, Adapter] = {}
        self._name_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.app = web.Application(middlewares=[*middlewares, _errors])
        routes = self.app.router
        for read in (self.health, self.version, self.server_info, self.metrics, self.is_paused):
            routes.add_get(f"/{read.__name__}", read)
        for command in (self.pause, self.resume, self.reset_prefix_cache):
            routes.add_post(f"/{command.__name__}", command)
        routes.add_get("/v1/models", self.models)
        routes.add_post("/v1/completions", self.complete)
        routes.add_post("/v1/chat/completions", self.complete)
        routes.add_post("/v1/load_lora_adapter", self.load)
        routes.add_post("/v1/unload_lora_adapter", self.unload)

    async def health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": "0.27.1+embedded"})

    async def server_info(self, _: web.Request) -> web.Response:
        flags = asdict(self.engine.config) | {"served_model_name": self.name, "dtype": str(self.engine.model.dtype)}
        sections = {
            "model_config": ("model", "served_model_name", "dtype", "max_model_len", "logprobs_mode", "seed"),
            "lora_config": ("max_lora_rank", "max_loras", "max_cpu_loras"),
            "cache_config": ("block_size",),
        }
        config = {section: {key: flags[key] for key in keys} for section, keys in sections.items()}
        return web.json_response({"vllm_config": config | {"parallel_config": {"data_parallel_size": 1}}})

    async def metrics(self, _: web.Request) -> web.Response:
        registry, pool = CollectorRegistry(), self.engine.pool
        labels = {"engine": "0", "model_name": self.name}
        gauges = {
            "num_requests_running": len(self.engine.running),
            "num_requests_waiting": self.driver.waiting,
            "kv_cache_usage_perc": pool.usage,
        }
        for name, value in gauges.items():
            Gauge(f"vllm:{name}", name, labels, registry=registry).labels(**labels).set(value)
        for name in COUNTERS:
            Counter(f"vllm:{name}", name, labels, registry=registry).labels(**labels).inc(self.engine.counts[name])
        cache = {"block_size": pool.size, "kv_cache_size_tokens": pool.size * pool.count}
        Gauge("vllm:cache_config_info", "cache_config_info", cache, registry=registry).labels(**cache).set(1)
        return web.Response(body=generate_latest(registry), content_type="text/plain")

    async def models(self, _: web.Request) -> web.Response:
        config = self.engine.config
        base = dict(id=self.name, root=config.model, parent=None, max_model_len=config.max_model_len, object="model")
        child = base | {"parent": self.name, "max_model_len": None}
        loaded = [child | {"id": adapter.name, "root": adapter.path} for adapter in self.adapters.values()]
        return web.json_response({"object": "list", "data": [base, *loaded]})

    async def complete(self, http: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await http.read(), type=Completion)
        body.model = body.model or self.name
        if body.model != self.name and body.model not in self.adapters:
            return _error(404, "NotFoundError", f"The model `{body.model}` does not exist.", "model")
        request = body.to_request(self.engine, self.adapters.get(body.model))
        async with contextlib.aclosing(self.driver.generate(request, body.stream)) as progress:
            if not body.stream:
                await anext(progress)
                reply = body.reply(request, self.engine.tokenizer)
                return web.Response(body=msgspec.json.encode(reply), content_type="application/json")
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(http)
            sent = 0
            async for _ in progress:
                chunk = body.reply(request, self.engine.tokenizer, sent)
                sent = chunk.pop("usage")["completion_tokens"]
                await response.write(b"data: %b\n\n" % msgspec.json.encode(chunk))
                if chunk["choices"][0]["finish_reason"]:
                    break
        await response.write(b"data: [DONE]\n\n")
        return response

    async def load(self, request: web.Request) -> web.Response:
        # Shielded: as in vLLM, a load whose caller has gone still succeeds.
        return await asyncio.shield(self._load(msgspec.json.decode(await request.read(), type=_Lora)))

    async def _load(self, body: _Lora) -> web.Response:
        name, path = body.lora_name, body.lora_path
        if not name or not path:
            return _error(400, "InvalidUserInput", "Both 'lora_name' and 'lora_path' must be provided.")
        async with self._name_locks[name]:
            if name in self.adapters and not body.load_inplace:
                return _error(400, "InvalidUserInput", f"The lora adapter '{name}' has already been loaded.")
            try:
                self.adapters[name] = await self.driver.between_steps(self.engine.load, name, path)
            except (FileNotFoundError, NotADirectoryError):
                return _error(404, "NotFoundError", f"Loading lora {name} failed: No adapter found for {path}")
            except Exception as error:
                return _error(500, "InternalServerError", f"Call to add_lora method failed: {error}")
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(self, request: web.Request) -> web.Response:
        name = msgspec.json.decode(await request.read(), type=_Lora).lora_name
        async with self._name_locks[name]:
            # Only the name goes. Accepted requests finish on the adapter, and its cache blocks stay.
            if self.adapters.pop(name, None) is None:
                return _error(404, "NotFoundError", f"The lora adapter '{name}' cannot be found.")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def pause(self, request: web.Request) -> web.Response:
        mode = request.query.get("mode", "abort")
        if mode not in ("abort", "wait", "keep"):
            raise ValueError("mode must be abort, wait or keep.")
        await self.driver.pause(mode, _flag(request, "clear_cache", True))
        return web.json_response({"status": "paused"})

    async def resume(self, _: web.Request) -> web.Response:
        self.driver.resume()
        return web.json_response({"status": "resumed"})

    async def is_paused(self, _: web.Request) -> web.Response:
        return web.json_response({"is_paused": self.driver.paused})

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        preempt = _flag(request, "reset_running_requests", False)
        return web.json_response({"success": await self.driver.between_steps(self.engine.reset_prefix_cache, preempt)})


async def serve(engine: Engine, host: str, port: int, middlewares: Sequence[Middleware] = ()) -> None:
    """Serve until the engine dies."""
    server = Server(engine, [_no_web_pages(host), *middlewares])
    runner = web.AppRunner(server.app, handler_cancellation=True, access_log=None, keepalive_timeout=5)
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    print(f"Serving {server.name} on http://{host}:{port}", flush=True)
    await server.driver.run()
