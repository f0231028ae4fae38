"""The `lorasync` command."""

import argparse
import json
import signal
import sys
from pathlib import Path
from typing import Any

from .errors import InputError, RunError


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["proxy"]:  # it has its own parser, and starts without the launcher's imports
        from .proxy.command import main as proxy

        return proxy(argv[1:], prog="lorasync proxy")
    args = _parser().parse_args(argv)
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN:  # as under nohup
            signal.signal(signum, signal.default_int_handler)
    try:
        args.command(args)
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lorasync", description="Async GRPO with rank-1 LoRA across separate machines.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(command=command)
        return sub

    def takes_recipe(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        sub.add_argument("recipe", metavar="RECIPE", help="a preset, such as laptop, or a TOML file")
        sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change one recipe key")
        sub.add_argument("--out", type=Path, metavar="DIR", help="the run folder (default: runs/RECIPE)")
        return sub

    takes_recipe(add("run", _run, "train, or resume an unfinished run"))
    plan = takes_recipe(add("plan", _plan, "show what would start and what it would cost"))
    plan.add_argument("--json", action="store_true", help="print JSON")
    add("proxy", None, "the proxy alone, for any TRL script")
    return parser


def _recipe_and_folder(args: argparse.Namespace) -> tuple[Any, Path]:
    from .launch.recipe import parse_setting, resolve

    return resolve(args.recipe, dict(map(parse_setting, args.set))), args.out or Path("runs", Path(args.recipe).stem)


def _run(args: argparse.Namespace) -> None:
    from .launch import run

    recipe, out = _recipe_and_folder(args)

    def show(row: dict[str, Any]) -> None:
        figures = {"reward": "reward", "staleness": "sample/staleness_mean", "seconds": "perf/step_s"}
        shown = "".join(f"  {label} {row[key]:.2f}" for label, key in figures.items() if row.get(key) is not None)
        _say(f"step {row['step']:>{len(str(recipe.steps))}}/{recipe.steps}{shown}")

    run(recipe, out, on_step=show, say=_say)
    _say(f"Done. The adapter is in {out / 'final-adapter'}.")


def _plan(args: argparse.Namespace) -> None:
    from .launch.api import describe, plan

    planned = plan(*_recipe_and_folder(args))
    print(json.dumps(planned, indent=2) if args.json else describe(planned))


def _say(text: str) -> None:
    print(text, flush=True)
