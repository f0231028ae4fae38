"""What the check before a launch passes, training can run: so a reward is tried as training will call it."""

import ast
import importlib.util
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError, ending
from ..recipe import Recipe
from ..task.data import Problem
from ..task.user_reward import HUNG_S, SLOW_S
from .jobs.specs import IN_THE_IMAGE, requirements
from .processes import child_environment
from .services import PACKAGE, module

PROBLEMS_TRIED = 4


class RewardTrial:
    """A few groups of made-up replies, and the ways to put them to the recipe's reward."""

    def __init__(
        self,
        recipe: Recipe,
        problems: list[Problem],
        tokenizer: Any,
        stops: Sequence[int],
        say: Callable[[str], object],
    ) -> None:
        self._recipe, self._stops, self._say = recipe, stops, say
        self._groups = []
        for problem in problems[:: max(1, len(problems) // PROBLEMS_TRIED)][:PROBLEMS_TRIED]:
            for texts in _made_up_groups(problem, recipe.group_size):
                ids = [[*tokenizer.encode(text, add_special_tokens=False), stops[0]] for text in texts]
                self._groups.append((problem, texts, ids))

    def of_own_file(self) -> None:
        """A run gets a copy of the file, with none of its neighbours."""
        file = Path(self._recipe.reward.rpartition(":")[0])
        with tempfile.TemporaryDirectory() as folder:
            try:
                _check_imports(file, self._recipe)
                shutil.copyfile(file, Path(folder, runfolder.REWARD))
            except (ImportError, OSError, SyntaxError, ValueError) as error:
                raise InputError(f"reward={self._recipe.reward} cannot run: {type(error).__name__}: {error}") from None
            in_training = self.as_in_training(Path(folder))
        if len(set(in_training)) > 1:
            return
        if len(set(self._ask(None, on_a_thread=False).get("rewards", []))) > 1:
            raise InputError(
                f"reward={self._recipe.reward} tells right from wrong where it lies, but as training runs it, every "
                f"reply gets {in_training[0]}. Does a `try` hide an error? {_DIFFERENCES}"
            )

    def as_in_training(self, folder: Path) -> list[float | None]:
        """With the copy of the reward that is in this folder."""
        outcome = self._ask(folder, on_a_thread=True)
        if "error" not in outcome:
            return outcome["rewards"]
        only_in_training = "rewards" in self._ask(None, on_a_thread=False)
        raise InputError(outcome["error"] + (f"\n{_DIFFERENCES}" if only_in_training else ""))

    def _ask(self, folder: Path | None, on_a_thread: bool) -> dict[str, Any]:
        recipe = self._recipe.model_dump() | {"temperature": 1, "group_size": 2}  # a held-out task's may be neither
        trial = {"recipe": recipe, "stops": self._stops, "groups": self._groups, "on_a_thread": on_a_thread}
        elsewhere = folder if self._recipe.backend == "jobs" else None  # a Job has nothing of this directory
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "trial.json")
            file.write_text(json.dumps(trial | {"folder": folder and str(folder)}))
            self._run([*module("task.trial"), str(file)], elsewhere)
            return json.loads(file.read_text())

    def _run(self, command: list[str], directory: Path | None) -> None:
        name, quiet = f"reward={self._recipe.reward}", subprocess.DEVNULL
        child = subprocess.Popen(
            command, cwd=directory, env=child_environment(), stdin=quiet, stdout=quiet, stderr=quiet
        )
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
    "Training runs a copy of that one file, without the files beside it, and on a thread, where signals do not work. "
    "math-verify needs parsing_timeout=None and timeout_seconds=None there."
)


def _made_up_groups(problem: Problem, size: int) -> list[list[str]]:
    """Groups of the real size that between them hold every kind of reply."""
    answers = problem.get("answer", "1")
    gold = str(answers[0] if isinstance(answers, list) else answers)
    kinds = [f"\\boxed{{{gold}}}", gold, "I do not know.", ""]  # a model may well answer with any of these
    replies = itertools.cycle(kinds)
    return [list(itertools.islice(replies, size)) for _ in range(0, len(kinds), size)]


def _check_imports(path: Path, recipe: Recipe) -> None:
    """The file travels alone, so what it imports must be installed where it runs."""
    nodes = list(ast.walk(ast.parse(path.read_bytes(), path.name)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    on_jobs = {_project(line) for line in [*IN_THE_IMAGE, *requirements(recipe).splitlines()]}
    for top in sorted({name.partition(".")[0] for name in names} - {*sys.stdlib_module_names, PACKAGE.split(".")[0]}):
        if not top or path.with_name(top).joinpath("__init__.py").exists() or path.with_name(f"{top}.py").exists():
            raise ImportError(f"it imports its neighbour {top or '.'}, but only this one file is copied")
        if recipe.backend == "jobs" and importlib.util.find_spec(top):
            projects = metadata.packages_distributions().get(top, [top])
            if not on_jobs & set(map(_project, projects)):
                raise ImportError(f"the trainer Job may lack {top}. Add it: --set pip_packages={projects[0]}")


def _project(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()
