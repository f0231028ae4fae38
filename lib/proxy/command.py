"""The proxy as a program."""

import argparse
import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
from pathlib import Path

import uvloop

from ..sync import Expected, lora_rank_limit
from .app import Proxy
from .config import ProxyConfig
from .router import RULES

TIMINGS = {
    "load_timeout_s": "how long a load may take to reach its first replica",
    "grace_s": "how much longer the other replicas are waited for",
    "retry_s": "the wait between two tries of a load",
    "poll_s": "the wait between two health checks",
    "silent_s": "how long health checks may fail before a replica is set aside",
    "stall_s": "how long a busy replica may produce no token before it is set aside",
    "pause_lease_s": "how long a pause lasts if the trainer neither loads nor resumes",
}


def main(argv: list[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description="Make several vLLM replicas look like one server to TRL.")
    add = parser.add_argument
    add("--port", type=int, default=8000, help="on 127.0.0.1 (default: %(default)s)")
    add("--replica", dest="replicas", action="append", default=[], metavar="URL", help="once for each replica")
    add("--replicas-file", type=Path, metavar="PATH", help="one URL a line; a new line joins the running proxy")
    add("--token-env", metavar="NAME", help="the environment variable that holds a bearer token for every replica")
    add("--sync", choices=["overlap", "pause"], default=ProxyConfig.sync, help="default: %(default)s")
    add("--routing", choices=RULES, default=ProxyConfig.routing, help="default: %(default)s")
    add("--imbalance", type=int, help="extra requests in flight that a match is worth (default: 16; published: 8)")
    add("--records", type=Path, metavar="DIR", help="write routing.jsonl, sync.jsonl and replicas.jsonl here")
    add("--no-policy-check", dest="check_policy", action="store_false", help="trust every acknowledged load")
    add("--model", help="refuse a replica that serves another model")
    add("--max-staleness", type=int, help="refuse a replica with too few adapter slots for this")
    add("--rank", type=int, help="refuse a replica whose rank limit is below this")
    add("--logprobs-mode", default=Expected.logprobs_mode, help="refuse any other (default: %(default)s)")
    for name, meaning in TIMINGS.items():
        flag = "--" + name.replace("_", "-")
        add(flag, type=float, default=getattr(ProxyConfig, name), metavar="S", help=f"{meaning} (default: %(default)s)")
    options = vars(parser.parse_args(argv))
    port = options.pop("port")
    expected = Expected(*(options.pop(key) for key in ("model", "max_staleness", "rank", "logprobs_mode")))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        lora_rank_limit(expected.rank or 1)
        config = ProxyConfig(expected=expected, **options)
        allow_many_connections()
        gc.set_threshold(20_000)  # at the default, every open request is searched for garbage again and again
        return uvloop.run(_serve(config, port))
    except (ValueError, OverflowError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def allow_many_connections() -> None:
    """Each open rollout takes two file descriptors, and macOS starts a process with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10_240, 65_536):
        with contextlib.suppress(ValueError, OSError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))


async def _serve(config: ProxyConfig, port: int) -> int:
    async with Proxy(config, port) as proxy:
        logging.info("Proxy for %d replicas on %s", len(config.replicas), proxy.url)
        pool = proxy.pool
        ending = asyncio.create_task(proxy.fleet.until(lambda: pool.startup_errors and not pool.unseen, None))
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signum, ending.cancel)
        await asyncio.wait([ending])
        if ending.cancelled():
            return 0
        raise ValueError("the start-up checks failed:\n" + "\n".join(pool.startup_errors.values()))
