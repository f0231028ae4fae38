"""What the check before a launch passes, training can run: so a reward is tried as training will call it."""

import importlib.util
import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError, ending
from ..recipe import Recipe
from ..task.lengths import Problem, Say
from ..task.own_files import imported_by, own_files
from ..task.user_reward import HUNG_S, SLOW_S
from .jobs.specs import IN_THE_IMAGE, requirements
from .processes import child_environment
from .services import module

PROBLEMS_TRIED = 4
FILES_LISTED = 20
_CALL = {"type": "function", "function": {"name": "?", "arguments": {}}}
_FAILURE = {"role": "tool", "name": "?", "content": "TypeError"}
_BROKEN_OFF = [{"role": "assistant", "content": "", "tool_calls": [_CALL]}, _FAILURE]


class RewardTrial:
    """A few groups of made-up replies, and the ways to put them to the recipe's rewards, tools and environment."""

    def __init__(self, recipe: Recipe, problems: list[Problem], tokenizer: Any, stops: Sequence[int], say: Say) -> None:
        self._recipe, self._stops, self._say = recipe, stops, say
        self._groups: list[tuple[Problem, list[Any], list[list[int]]]] = []
        for problem in problems[:: max(1, len(problems) // PROBLEMS_TRIED)][:PROBLEMS_TRIED]:
            for texts in _made_up_groups(problem, recipe.group_size):
                ids = [[*tokenizer.encode(text, add_special_tokens=False), stops[0]] for text in texts]
                self._groups.append((problem, texts, ids))
        if recipe.has_tools:
            self._groups.append((problem, [_BROKEN_OFF] * len(texts), ids))

    def of_own_files(self) -> dict[str, Any]:
        """Try the copy that a run would get. Returns what `task.trial` found."""
        with tempfile.TemporaryDirectory() as folder:
            for name, file in shipped_code(self._recipe, self._say).items():
                runfolder.copy(file, Path(folder, name))
            found = self.as_in_training(Path(folder), own_files(self._recipe).mains)
        constant = [number for number, values in enumerate(found["rewards"]) if len(set(values)) == 1]
        where_it_lies = self._ask(None, on_a_thread=False).get("rewards") if constant else None
        for number in constant:
            if where_it_lies and len(set(where_it_lies[number])) > 1:
                raise InputError(
                    f"reward={self._recipe.rewards[number]} tells right from wrong where it lies, but as training runs "
                    f"it, every reply gets {found['rewards'][number][0]}. Does a `try` hide an error? {_DIFFERENCES}"
                )
            if len(self._recipe.rewards) > 1:  # a lone one is named in training, when no group differs
                self._say(
                    f"Warning: reward={self._recipe.rewards[number]} gave {found['rewards'][number][0]} to every "
                    "made-up reply, the right answer too. `lorasync try` shows what it makes of real ones."
                )
        return found

    def as_in_training(self, folder: Path, mains: dict[str, str]) -> dict[str, Any]:
        """With the copy of the code that is in this folder."""
        outcome = self._ask(folder, on_a_thread=True, mains=mains)
        if "error" not in outcome:
            return outcome
        only_in_training = "rewards" in self._ask(None, on_a_thread=False)
        raise InputError(outcome["error"] + (f"\n{_DIFFERENCES}" if only_in_training else ""))

    def _ask(self, folder: Path | None, on_a_thread: bool, mains: dict[str, str] | None = None) -> dict[str, Any]:
        code = {label: str(self._recipe.code_file(label)) for label in self._recipe.own_code}
        code |= {label: str(folder / name) for label, name in (mains or {}).items() if folder}
        recipe = self._recipe.model_dump() | {"temperature": 1, "group_size": 2}  # a held-out task's may be neither
        trial = {"recipe": recipe, "stops": self._stops, "groups": self._groups, "on_a_thread": on_a_thread}
        elsewhere = folder if self._recipe.backend == "jobs" else None  # a Job has nothing of this directory
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "trial.json")
            file.write_text(json.dumps(trial | {"code": code}))
            self._run([*module("task.trial"), str(file)], elsewhere)
            return json.loads(file.read_text())

    def _run(self, command: list[str], directory: Path | None) -> None:
        name = ", ".join(self._recipe.own_code or self._recipe.rewards)
        quiet: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        child = subprocess.Popen(command, cwd=directory, env=child_environment(), **quiet)
        try:
            try:
                child.wait(SLOW_S)
            except subprocess.TimeoutExpired:
                self._say(f"Warning: {name} has taken over {SLOW_S:.0f} s on {len(self._groups)} groups. Waiting.")
                child.wait(HUNG_S)
        except subprocess.TimeoutExpired:
            raise InputError(f"{name} has not returned for {HUNG_S:.0f} s. Give its slow calls a timeout.") from None
        finally:
            child.kill()
        if child.returncode:
            raise InputError(f"The process that tried {name} {ending(child.returncode)}.")


_DIFFERENCES = (
    "Training runs a copy, which has only those files beside it that it imports, or finds from __file__ as in "
    "Path(__file__).with_name('words.txt'), and no hidden ones. It runs on a thread, where signals do not work: "
    "math-verify needs parsing_timeout=None and timeout_seconds=None there."
)


def _made_up_groups(problem: Problem, size: int) -> list[list[str]]:
    """Groups of the real size that between them hold every kind of reply."""
    answers = problem.get("answer", "1")
    first = answers[0] if isinstance(answers, list) and answers else answers
    gold = json.dumps(first) if isinstance(first, dict) else str(first)
    kinds = [f"\\boxed{{{gold}}}", gold, "I do not know.", ""]  # a model may well answer with any of these
    kinds.append(f"<think>\nI see.\n</think>\n<answer>{gold}</answer>")
    replies = itertools.cycle(kinds)
    return [list(itertools.islice(replies, size)) for _ in range(0, len(kinds), size)]


def shipped_code(recipe: Recipe, say: Say) -> dict[str, Path]:
    """`own_files`, checked and listed."""
    try:
        files = own_files(recipe).files
        if recipe.backend == "jobs":
            _check_imports(files, recipe)
    except InputError:
        raise
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{', '.join(recipe.own_code)} cannot run: {type(error).__name__}: {error}") from None
    if len(files) > 1:
        names = [name.split("/", 2)[2] for name in files]
        more = f" and {len(names) - FILES_LISTED} more" if len(names) > FILES_LISTED else ""
        kilobytes = sum(file.stat().st_size for file in files.values()) / 1000
        say(f"These files go with the run ({kilobytes:,.1f} kB): {', '.join(names[:FILES_LISTED])}{more}.")
    return files


def _check_imports(files: dict[str, Path], recipe: Recipe) -> None:
    """What the code imports, and does not bring along, must be installed in the trainer Job."""
    modules = [file for file in files.values() if file.suffix == ".py"]
    brought = {part.removesuffix(".py") for name in files for part in name.split("/")[2:3]}
    on_jobs = {_project(line) for line in [*IN_THE_IMAGE, *requirements(recipe).splitlines()]}
    for top in sorted(set().union(*map(imported_by, modules)) - brought):
        if importlib.util.find_spec(top):
            projects = metadata.packages_distributions().get(top, [top])
            if not on_jobs & set(map(_project, projects)):
                raise ImportError(f"the trainer Job may lack {top}. Add it: --set pip_packages={projects[0]}")


def _project(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()
