"""The launcher's commands: what each calls, and what it prints. arguments.py has their flags."""

import argparse
import gc
import io
import json
import signal
import sys
from pathlib import Path

from .. import runfolder
from ..errors import InputError, RunError, Stopped, printable
from ..recipe import Recipe, is_a_run, parse_setting, resolve
from . import api, planning
from .arguments import parser
from .eval_command import evaluate_run, recipe_of
from .export_command import export
from .filter_command import filter_problems
from .local import progress_line
from .try_command import try_recipe


def main(argv: list[str]) -> int:
    """Where `lorasync.cli` hands over. Returns the exit code."""
    gc.set_threshold(100_000)  # at the usual 700, collecting takes a third of the time to import transformers
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that takes only ASCII must still get its answer
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parser().parse_args(argv)
    # Not SIGHUP: a closed terminal leaves a run on Jobs going, and the reaper ends one on this machine.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.default_int_handler)
    try:
        _COMMANDS[args.command](args)
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return 130
    except (InputError, RunError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _ask(question: str) -> bool:
    if not sys.stdin.isatty():
        return False
    _say(f"{question} [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _recipe(args: argparse.Namespace) -> Recipe:
    return resolve(args.recipe, dict(map(parse_setting, args.set)))


def _out(args: argparse.Namespace) -> Path:
    if args.out:
        return args.out
    return Path(args.recipe) if is_a_run(args.recipe) else Path("runs", Path(args.recipe).stem)


def _try(args: argparse.Namespace) -> None:
    if is_a_run(args.recipe):
        run = Path(args.recipe).resolve()
        recipe, adapter = recipe_of(run, dict(map(parse_setting, args.set))), args.adapter or run
    else:
        recipe, adapter = _recipe(args), args.adapter
    try_recipe(recipe, adapter, args.prompt, problems=args.problems, say=_say)


def _run(args: argparse.Namespace) -> None:
    recipe = _recipe(args)
    out = api.run(
        recipe,
        _out(args),
        yes=args.yes or _ask,
        detach=args.detach,
        on_step=lambda row: _say(progress_line(row, recipe.steps)),
        say=_say,
    )
    if runfolder.RunFolder(out).is_finished:
        _say(f"The adapter is in {out / runfolder.FINAL}.")


def _plan(args: argparse.Namespace) -> None:
    planned = planning.plan(_recipe(args), _out(args))
    _say(json.dumps(planned, indent=2) if args.json else planning.describe(planned))


def _doctor(args: argparse.Namespace) -> None:
    api.doctor(_recipe(args), yes=args.yes or _ask, say=_say)


def _status(args: argparse.Namespace) -> None:
    rows = api.status(args.run, args.namespace)
    _say("\n".join("{run:20} {job:12} {stage:11} {detail}".format(**row) for row in rows) or "No Jobs were found.")


def _logs(args: argparse.Namespace) -> None:
    api.logs(args.run, args.job, args.follow, args.namespace, _say)


def _stop(args: argparse.Namespace) -> None:
    _say("Stopped." if api.stop(args.run, args.namespace) else "It had already ended.")


def _report(args: argparse.Namespace) -> None:
    from ..analysis.report import write_report  # pandas and matplotlib take a second to import

    written = write_report(args.source, args.out, args.name, published_task=args.published_task)
    _say(f"{written.text}\n\nThe report and its figures are in {written.folder}: open report.html.")


def _eval(args: argparse.Namespace) -> None:
    changes = dict(map(parse_setting, args.set))
    evaluate_run(args.run, args.dataset, adapters=args.adapter, out=args.out, say=_say, **changes)


def _export(args: argparse.Namespace) -> None:
    export(args.run, args.out, adapter=args.adapter, say=_say)


def _filter(args: argparse.Namespace) -> None:
    filter_problems(_recipe(args), args.out, samples=args.samples, low=args.low, high=args.high, say=_say)


def _download(args: argparse.Namespace) -> None:
    default = Path(args.run) if runfolder.RunFolder(args.run).exists else Path("runs", Path(args.run).name)
    out = args.out or default
    _say(f"The run is in {api.download(args.run, out, args.bucket, args.namespace, args.checkpoints)}.")


_COMMANDS = {
    "try": _try,
    "run": _run,
    "plan": _plan,
    "doctor": _doctor,
    "status": _status,
    "logs": _logs,
    "stop": _stop,
    "download": _download,
    "report": _report,
    "eval": _eval,
    "export": _export,
    "filter": _filter,
}
