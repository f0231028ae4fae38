"""Tries the user's rewards, tools and environment on made-up replies, through the `Task` that training will use."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .. import runfolder
from ..errors import InputError, RewardError
from ..recipe import Recipe
from ..task.calls import start
from ..task.chat import Chat, Conversation, Turn
from ..task.lengths import Problem, Say
from ..task.loading import installed_name
from ..task.own_files import OwnFiles, imported_by, own_files
from ..task.rewards import Values
from ..task.task import Task
from .jobs.specs import IN_THE_IMAGE, requirements

PROBLEMS_TRIED = 4
FILES_LISTED = 20
_CALL = {"type": "function", "function": {"name": "?", "arguments": {}}}
_BROKEN_OFF: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "?", "content": "TypeError"},
]
_ONLY_A_COPY = (
    "Training runs a copy, which has only those files beside it that it imports, or finds from __file__ as in "
    "Path(__file__).with_name('words.txt'), and no hidden ones."
)


class Findings(NamedTuple):
    """The tools as the model is told of them, and each reward's value for every made-up reply."""

    tools: list[dict[str, Any]]
    values: list[Values]


def check_code(recipe: Recipe, chat: Chat, problems: list[Problem], say: Say) -> list[dict[str, Any]]:
    """Try the copy of the code that a run would get.

    Returns the tools' schemas, or raises InputError.
    """
    _list_files(recipe, say)
    with with_copied_code(recipe) as (copied, folder):
        # A Job has nothing of this directory.
        elsewhere = folder if recipe.backend == "jobs" else None
        try:
            found = try_code(copied, chat, problems, elsewhere)
        except InputError as error:
            if not _where_it_lies(recipe, chat, problems):
                raise
            raise InputError(f"{error}\n{_ONLY_A_COPY}") from None

    constant = [number for number, values in enumerate(found.values) if len(set(values)) == 1]
    original = _where_it_lies(recipe, chat, problems) if constant else None
    for number in constant:
        label, value = recipe.rewards[number], found.values[number][0]
        if original and len(set(original.values[number])) > 1:
            raise InputError(
                f"reward={label} tells right from wrong where it lies, but as training runs it, "
                f"every reply gets {value}. Does a `try` hide an error? {_ONLY_A_COPY}"
            )
        # With no answers, no made-up reply is right. A lone reward that never varies stops the run.
        if "answer" in problems[0] and len(recipe.rewards) > 1:
            say(
                f"Warning: reward={label} gave {value} to every made-up reply, the right answer too. "
                "`lorasync try` shows what it makes of real ones."
            )
    return found.tools


@contextlib.contextmanager
def with_copied_code(recipe: Recipe) -> Iterator[tuple[Recipe, Path]]:
    """The recipe as a run has it, with a copy of just those files that go with a run, and the copy's folder."""
    code = _checked_files(recipe)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, file in code.files.items():
            runfolder.copy(file, folder / name)
        mains = {label: folder / name for label, name in code.mains.items()}
        copies = dataclasses.replace(recipe.copies, files={**recipe.copies.files, **mains})
        yield recipe.with_copies(copies), folder


def try_code(
    recipe: Recipe,
    chat: Chat,
    problems: list[Problem],
    directory: Path | None = None,
) -> Findings:
    """With the code wherever the recipe has it. Raises InputError if that fails."""
    chosen = problems[:: max(1, len(problems) // PROBLEMS_TRIED)][:PROBLEMS_TRIED]
    with Task(recipe, chat, checking=True, directory=directory) as task:
        try:
            return start(_try(task, recipe, chosen)).result()
        except RewardError as error:
            raise InputError(str(error)) from None


def _where_it_lies(recipe: Recipe, chat: Chat, problems: list[Problem]) -> Findings | None:
    try:
        return try_code(recipe, chat, problems)
    except InputError:
        return None


async def _try(task: Task, recipe: Recipe, problems: list[Problem]) -> Findings:
    async def say_nothing(prompt: list[int]) -> Turn:
        return Turn(prompt, [task.chat.stops[0]])

    openings = [await task.play(problem, say_nothing) for problem in problems]
    if not recipe.rewards and not openings[0].own_rewards:
        raise RewardError(f"reward is empty, so environment={recipe.environment} needs a get_reward method.")
    if not any(opening.turns for opening in openings):
        cause = f"With the tools and the environment's words, no prompt that was tried fits context={recipe.context}"
        raise RewardError(f"{cause} beside max_tokens={recipe.max_tokens}. Raise context or lower max_tokens.")

    values: list[Values] = [[] for _ in recipe.rewards]
    for problem, opening in zip(problems, openings, strict=True):
        for talks in _made_up_groups(problem, opening, recipe.group_size):
            of_this_group = await task.rewards.values(problem, talks)
            for so_far, new in zip(values, of_this_group.values(), strict=True):
                so_far += new
    return Findings(list(openings[0].tools.values()), values)


def _made_up_groups(problem: Problem, opening: Conversation, size: int) -> list[list[Conversation]]:
    """Groups of the real size that between them hold every kind of reply."""
    answers = problem.get("answer", "1")
    first = answers[0] if isinstance(answers, list) and answers else answers
    gold = json.dumps(first) if isinstance(first, dict) else str(first)
    tagged = f"<think>\nI see.\n</think>\n<answer>{gold}</answer>"
    texts = [f"\\boxed{{{gold}}}", gold, "I do not know.", "", tagged]
    kinds = [_saying(text, opening) for text in texts]
    if opening.tools:
        kinds.append(_saying("", opening))
        kinds[-1].completion = _BROKEN_OFF
    replies = itertools.cycle(kinds)
    return [list(itertools.islice(replies, size)) for _ in range(0, len(kinds), size)]


def _saying(text: str, opening: Conversation) -> Conversation:
    chat = opening.chat
    talk = Conversation(chat, opening.prompt, list(opening.tools.values()))
    if talk.next_prompt:
        if chat.opens_a_thought(talk.next_prompt):
            text = "I see.\n</think>\n" + text.rpartition("</think>\n")[2]
        ids = chat.tokenizer.encode(text, add_special_tokens=False)
        talk.add(Turn(talk.next_prompt, [*ids, chat.stops[0]]))
    return talk


def _checked_files(recipe: Recipe) -> OwnFiles:
    try:
        code = own_files(recipe)
        if recipe.backend == "jobs":
            _check_imports(code.files, recipe)
    except InputError:
        raise
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{', '.join(recipe.own_code)} cannot run: {type(error).__name__}: {error}") from None
    return code


def _list_files(recipe: Recipe, say: Say) -> None:
    files = _checked_files(recipe).files
    if len(files) > 1:
        names = [name.split("/", 2)[2] for name in files]
        more = f" and {len(names) - FILES_LISTED} more" if len(names) > FILES_LISTED else ""
        kilobytes = sum(file.stat().st_size for file in files.values()) / 1000
        say(f"These files go with the run ({kilobytes:,.1f} kB): {', '.join(names[:FILES_LISTED])}{more}.")


def _check_imports(files: dict[str, Path], recipe: Recipe) -> None:
    """What the code imports, and does not bring along, must be installed in the trainer Job."""
    imported = {name for file in files.values() if file.suffix == ".py" for name in imported_by(file)}
    imported |= {installed_name(recipe.code_file(label)).partition(".")[0] for label in recipe.own_code}
    brought = {part.removesuffix(".py") for name in files for part in name.split("/")[2:]}
    listed = [*IN_THE_IMAGE, *requirements(recipe).splitlines()]
    lines = (line.partition("#")[0].strip() for line in listed)
    on_jobs = {canonicalize_name(Requirement(line).name) for line in lines if line}
    for top in sorted(imported - brought - {"", "lorakit", "lorasync"}):
        if importlib.util.find_spec(top):
            projects = metadata.packages_distributions().get(top, [top])
            if on_jobs.isdisjoint(map(canonicalize_name, projects)):
                raise ImportError(f"the trainer Job may lack {top}. Add it: --set pip_packages={projects[0]}")
