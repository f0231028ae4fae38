"""Starts the embedded engine. It takes vLLM's flags, so one command line serves for both."""

import pkgutil

import uvloop

from ...imports import uncollected
from .middleware import from_asgi, pass_on

with uncollected():
    from transformers import HfArgumentParser

    from .core import Engine, EngineConfig
    from .server import serve

if __name__ == "__main__":
    parser = HfArgumentParser(EngineConfig, description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--generation-config", choices=["vllm"], help="the model's own defaults are never used")
    parser.add_argument("--middleware", action="append", default=[], metavar="MODULE.CLASS", help="an ASGI class")
    parser.add_argument("--enable-lora", "--enable-prompt-tokens-details", action="store_true", help="always on")
    config, args = parser.parse_args_into_dataclasses(look_for_args_file=False)
    middlewares = [from_asgi(pkgutil.resolve_name(name)(pass_on)) for name in args.middleware]
    uvloop.run(serve(Engine(config), args.host, args.port, middlewares))
