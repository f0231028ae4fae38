"""The `lorasync` command. It runs `proxy` itself, and hands every other command to the kit."""

import sys
from importlib import import_module, util

from . import __version__


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["proxy"]:
        from .proxy.command import main as proxy

        return proxy(argv[1:], prog="lorasync proxy")
    if not util.find_spec("lorakit"):
        others = "needs the package lorakit: install the whole project, with `pip install .` in its top folder."
        print(f"{__package__} {__version__} has one command, `proxy`. Any other {others}", file=sys.stderr)
        return 0 if argv in (["--version"], ["--help"], ["-h"]) else 2
    if __package__ != "lorasync":
        print(f"This command uses the installed kit, with its own sync and proxy, not {__package__}.", file=sys.stderr)
    return import_module("lorakit.launch.commands").main(argv)
