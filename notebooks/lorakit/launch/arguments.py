"""The command line's commands and flags."""

import argparse
from collections.abc import Callable
from pathlib import Path

from .. import __version__
from ..presets import PRESETS
from ..runfolder import FINAL

Parser = argparse.ArgumentParser
Add = Callable[..., object]

_SUMMARIES = {
    "try": "show real replies and their rewards, before training or after",
    "run": "train, resume an unfinished run, or repeat a run in a new folder",
    "plan": "show what would start and what it would cost",
    "doctor": "rehearse a launch on CPU Jobs, in the real image, for cents",
    "status": "list a run's Jobs, or every run's",
    "logs": "show the log of one of a run's Jobs",
    "stop": "end a run",
    "download": "copy a run from its bucket",
    "report": "write a page on one run or several: verdicts, curves and rollouts",
    "eval": "score a run's adapters on a set of problems, in this process",
    "export": "write a run's model as a folder for transformers, vLLM and Ollama",
    "filter": "keep the problems that the recipe's model sometimes solves",
    "proxy": "the proxy alone, for any TRL script",
}


def parser() -> Parser:
    top = Parser("lorasync", description="Async GRPO with rank-1 LoRA across separate machines.")
    top.add_argument("--version", action="version", version=f"lorasync {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    each = {name: commands.add_parser(name, help=text, description=text) for name, text in _SUMMARIES.items()}

    for name in ("try", "run", "plan", "filter"):
        _add_recipe(each[name])
    _add_recipe(each["doctor"], default="smoke")
    for name in ("status", "logs", "stop", "download"):
        _add_run(each[name], is_optional=name == "status")
    for name in ("run", "plan", "download"):
        each[name].add_argument("--out", type=Path, metavar="DIR", help="the run folder (default: under runs/)")
    for name in ("run", "doctor"):
        each[name].add_argument("--yes", action="store_true", help="start paid Jobs without asking")
    each["run"].add_argument("--detach", action="store_true", help="return as soon as the Jobs have started")
    each["plan"].add_argument("--json", action="store_true", help="print JSON")

    _add_try_flags(each["try"].add_argument)
    _add_logs_flags(each["logs"].add_argument)
    _add_download_flags(each["download"].add_argument)
    _add_report_flags(each["report"].add_argument)
    _add_eval_flags(each["eval"].add_argument)
    _add_export_flags(each["export"].add_argument)
    _add_filter_flags(each["filter"].add_argument)
    return top


def _add_recipe(command: Parser, default: str | None = None) -> None:
    kinds = f"a TOML file, a run's folder, or one of {', '.join(PRESETS)}"
    command.add_argument("recipe", metavar="RECIPE", nargs="?" if default else None, default=default, help=kinds)
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change one recipe key")


def _add_run(command: Parser, is_optional: bool) -> None:
    command.add_argument("run", metavar="RUN", nargs="?" if is_optional else None, help="a run's folder, id or name")
    command.add_argument("--namespace", default="", help="the organisation that owns the Jobs (default: you)")


def _add_logs_flags(add: Add) -> None:
    add("--job", default="trainer", help="trainer (the default), watchdog, replica-0, ...")
    add("--follow", action="store_true", help="keep printing until the Job ends")


def _add_download_flags(add: Add) -> None:
    add("--bucket", default="", help="the bucket's name, if the run's Jobs are no longer listed")
    add("--checkpoints", action="store_true", help="copy every checkpoint, not only the last")


def _add_report_flags(add: Add) -> None:
    add("source", type=Path, nargs="+", metavar="DIR", help="runs, a trainer_state.json or a CSV")
    add("--out", type=Path, metavar="DIR", help="where it goes (default: report/ in a lone run)")
    add("--run", dest="name", metavar="NAME", help="which run, if a CSV file holds several")
    add("--published-task", action="store_true", help="a bare log is of the published recipe's task")


def _add_eval_flags(add: Add) -> None:
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("--dataset", help="a file or a Hub data set (default: the run's eval_dataset)")
    add("--adapter", action="append", metavar="NAME", help="base, or a folder of the run (default: all)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="such as eval_samples=16")
    add("--out", type=Path, metavar="FILE", help="also write the rows to this new .jsonl file")


def _add_export_flags(add: Add) -> None:
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new folder, or an unchanged earlier export")
    add("--adapter", default=FINAL, metavar="NAME", help="a folder of the run (default: %(default)s)")


def _add_filter_flags(add: Add) -> None:
    add("--out", type=Path, required=True, metavar="FILE", help="a new .jsonl file")
    add("--samples", type=int, default=16, help="tries a problem (default: %(default)s)")
    add("--low", type=float, default=0.2, help="the lowest pass rate kept (default: %(default)s)")
    add("--high", type=float, default=0.8, help="the highest (default: %(default)s)")


def _add_try_flags(add: Add) -> None:
    add("--adapter", metavar="PATH", help="an adapter or a run. A run's folder may also be the RECIPE")
    add("--prompt", metavar="TEXT", help="answer this, with the recipe's system prompt and tools")
    add("--problems", type=int, default=8, metavar="N", help="how many to try (default: %(default)s)")
