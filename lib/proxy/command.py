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
from typing import Any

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
    "stall_s": "how long a busy replica may make no token, loads and pauses apart",
    "pause_lease_s": "how long a pause lasts if the trainer neither loads nor resumes",
}


def _parser(prog: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description="Make several vLLM replicas look like one server to TRL.")

    def add(flag: str, meaning: str, **options: Any) -> None:
        default = " (default: %(default)s)" if options.get("default") else ""
        parser.add_argument(flag, help=meaning + default, **options)

    add("--port", "on 127.0.0.1", type=int, default=8000)
    add("--replica", "once for each", dest="replicas", action="append", default=[], metavar="URL")
    add("--replicas-file", "one URL a line; new lines join later", type=Path, metavar="PATH")
    add("--token-env", "the environment variable with the replicas' bearer token", metavar="NAME")
    add("--sync", "whether to pause", choices=["overlap", "pause"], default=ProxyConfig.sync)
    add("--transport", "a shared folder, or HTTP", choices=["bucket", "direct"], default=ProxyConfig.transport)
    add("--routing", "how to choose a replica", choices=RULES, default=ProxyConfig.routing)
    add("--imbalance", "extra requests that a match is worth (default: 16; published: 8)", type=int)
    add("--records", "write routing.jsonl, sync.jsonl and replicas.jsonl", type=Path, metavar="DIR")
    add("--no-policy-check", "trust every load", dest="check_policy", action="store_false")
    add("--model", "refuse a replica that serves another model")
    add("--max-staleness", "refuse a replica with too few adapter slots for this", type=int)
    add("--rank", "refuse a replica whose rank limit is below this", type=int)
    add("--context", "refuse a replica whose --max-model-len is below this", type=int)
    add("--logprobs-mode", "refuse any other", default=Expected.logprobs_mode)
    for name, meaning in TIMINGS.items():
        add("--" + name.replace("_", "-"), meaning, type=float, default=getattr(ProxyConfig, name), metavar="S")
    return parser


def main(argv: list[str] | None = None, prog: str | None = None) -> int:
    options = vars(_parser(prog).parse_args(argv))
    port = options.pop("port")
    expected = Expected(**{key: options.pop(key) for key in vars(Expected())})
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        lora_rank_limit(expected.rank or 1)
        config = ProxyConfig(expected=expected, **options)
        allow_many_connections()
        gc.set_threshold(20_000)  # or every open request is searched for garbage again and again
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
        watcher = proxy.sync.watcher
        failed = proxy.fleet.until(lambda: watcher.startup_errors and not watcher.unseen, None)
        ending = asyncio.create_task(failed)
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
        for signum in (signal.SIGINT, signal.SIGTERM, *hangup):
            asyncio.get_running_loop().add_signal_handler(signum, ending.cancel)
        await asyncio.wait([ending])
        if ending.cancelled():
            return 0
        raise ValueError("the start-up checks failed:\n" + "\n".join(watcher.startup_errors.values()))
