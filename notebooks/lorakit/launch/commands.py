"""The launcher's commands: their arguments, and what they print."""

import argparse
import gc
import json
import signal
import sys
from pathlib import Path
from typing import Any

from .. import __version__, runfolder
from ..errors import InputError, RunError, Stopped, printable
from ..presets import PRESETS
from ..recipe import Recipe, parse_setting, resolve
from . import api, planning
from .local import progress_line
from .scoring import evaluate_run, filter_problems
from .trying import _as_it_was_run, try_recipe


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("lorasync", description="Async GRPO with rank-1 LoRA across separate machines.")
    top.add_argument("--version", action="version", version=f"lorasync {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(command=command)
        return sub

    trial = add("try", _try, "show real replies and their rewards, before training or after")
    run = add("run", _run, "train, or resume an unfinished run")
    plan = add("plan", _plan, "show what would start and what it would cost")
    doctor = add("doctor", _doctor, "rehearse a launch on CPU Jobs, in the real image, for cents")
    status = add("status", _status, "list a run's Jobs, or every run's")
    logs = add("logs", _logs, "show the log of one of a run's Jobs")
    stop = add("stop", _stop, "end a run")
    download = add("download", _download, "copy a run from its bucket")
    report = add("report", _report, "write a page on one run or several: verdicts, curves and rollouts")
    score = add("eval", _eval, "score a run's adapters on a set of problems, in this process")
    sift = add("filter", _filter, "keep the problems that the recipe's model sometimes solves")
    add("proxy", None, "the proxy alone, for any TRL script")

    for sub in (trial, run, plan, doctor, sift):
        optional: dict[str, Any] = {"nargs": "?", "default": "smoke"} if sub is doctor else {}
        sub.add_argument("recipe", metavar="RECIPE", help=f"a TOML file, or one of {', '.join(PRESETS)}", **optional)
        sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change one recipe key")
    for sub in (status, logs, stop, download):
        sub.add_argument("run", metavar="RUN", nargs="?" if sub is status else None, help="a run's name or folder")
        sub.add_argument("--namespace", default="", help="the organisation that owns the Jobs (default: you)")
    for sub in (run, plan, download):
        sub.add_argument("--out", type=Path, metavar="DIR", help="the run folder (default: under runs/)")
    for sub in (run, doctor):
        sub.add_argument("--yes", action="store_true", help="start paid Jobs without asking")
    trial.add_argument("--adapter", metavar="PATH", help="an adapter or a run. A run's folder may also be the RECIPE")
    trial.add_argument("--prompt", metavar="TEXT", help="answer this, with the recipe's system prompt and tools")
    trial.add_argument("--problems", type=int, default=8, metavar="N", help="how many to try (default: %(default)s)")
    run.add_argument("--detach", action="store_true", help="return as soon as the Jobs have started")
    plan.add_argument("--json", action="store_true", help="print JSON")
    logs.add_argument("--job", default="trainer", help="trainer (the default), watchdog, replica-0, ...")
    logs.add_argument("--follow", action="store_true", help="keep printing until the Job ends")
    download.add_argument("--bucket", default="", help="the bucket's name, if the run's Jobs are no longer listed")
    download.add_argument("--checkpoints", action="store_true", help="copy the checkpoints too")
    report.add_argument("source", type=Path, nargs="+", metavar="DIR", help="runs, a trainer_state.json or a CSV")
    report.add_argument("--out", type=Path, metavar="DIR", help="where the report goes (default: report/ in the run)")
    report.add_argument("--run", dest="name", metavar="NAME", help="which run, if a CSV file holds several")
    report.add_argument("--published-task", action="store_true", help="a bare log is of the published recipe's task")
    score.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    score.add_argument("--dataset", help="a file or a Hub data set (default: the run's eval_dataset)")
    score.add_argument("--adapter", action="append", metavar="NAME", help="base, or a folder of the run (default: all)")
    score.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as eval_samples=16")
    score.add_argument("--out", type=Path, metavar="FILE", help="also write the rows to this new .jsonl file")
    sift.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new .jsonl file")
    sift.add_argument("--samples", type=int, default=16, help="tries a problem (default: %(default)s)")
    sift.add_argument("--low", type=float, default=0.2, help="the lowest pass rate kept (default: %(default)s)")
    sift.add_argument("--high", type=float, default=0.8, help="the highest (default: %(default)s)")
    return top


def main(argv: list[str]) -> int:
    """Where `lorasync.cli` hands over. Returns the exit code."""
    gc.set_threshold(100_000)  # at the usual 700, collecting takes a third of the time to import transformers
    args = parser().parse_args(argv)
    # Not SIGHUP: a closed terminal leaves a run on Jobs going, and the reaper ends one on this machine.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.default_int_handler)
    try:
        args.command(args)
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
    return args.out or Path("runs", Path(args.recipe).stem)


def _try(args: argparse.Namespace) -> None:
    run = Path(args.recipe).resolve()
    if args.recipe in PRESETS or not (run / runfolder.RUN).exists():
        recipe, adapter = _recipe(args), args.adapter
    else:
        recipe, adapter = _as_it_was_run(run, dict(map(parse_setting, args.set))), args.adapter or run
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
    if runfolder.is_finished(out):
        _say(f"The adapter is in {out / runfolder.FINAL}.")


def _plan(args: argparse.Namespace) -> None:
    planned = planning.plan(_recipe(args), _out(args))
    _say(json.dumps(planned, indent=2) if args.json else planning.describe(planned))


def _doctor(args: argparse.Namespace) -> None:
    api.doctor(_recipe(args), yes=args.yes or _ask, say=_say)


def _status(args: argparse.Namespace) -> None:
    rows = api.status(args.run, args.namespace)
    _say("\n".join("{run:12} {job:12} {stage:11} {detail}".format(**row) for row in rows) or "No Jobs were found.")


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


def _filter(args: argparse.Namespace) -> None:
    filter_problems(_recipe(args), args.out, samples=args.samples, low=args.low, high=args.high, say=_say)


def _download(args: argparse.Namespace) -> None:
    out = args.out or Path("runs", Path(args.run).name)
    _say(f"The run is in {api.download(args.run, out, args.bucket, args.namespace, args.checkpoints)}.")
