"""Starts the embedded engine. It takes vLLM's flags, so one command line serves for both."""

import argparse
import pkgutil
from dataclasses import MISSING, fields

import uvloop

from ...imports import uncollected
from .middleware import from_asgi, pass_on

with uncollected():
    from .core import Engine, EngineConfig
    from .server import serve

ALWAYS_ON = ("--enable-lora", "--enable-prompt-tokens-details")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--generation-config", choices=["vllm"], help="the model's own defaults are never used")
    parser.add_argument("--middleware", action="append", default=[], metavar="MODULE.CLASS", help="an ASGI class")
    for flag in ALWAYS_ON:
        parser.add_argument(flag, action="store_true", help="always on")
    for field in fields(EngineConfig):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, required=field.default is MISSING)
    args = parser.parse_args()
    config = EngineConfig(**{field.name: getattr(args, field.name) for field in fields(EngineConfig)})
    middlewares = [from_asgi(pkgutil.resolve_name(name)(pass_on)) for name in args.middleware]
    uvloop.run(serve(Engine(config), args.host, args.port, middlewares))
