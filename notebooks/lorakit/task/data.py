"""Turns a data set's rows into the one shape the trainer uses: a chat `prompt` and a text `answer`."""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from ..errors import InputError
from .lengths import Problem, Say, prompt_ids, that_fit
from .prompts import to_messages, with_system_prompt
from .tables import merged_type, plain, read_table

__all__ = ["ASK_FOR_BOX", "Problem", "load_problems", "prompt_ids", "save_problems", "that_fit"]

ASK_FOR_BOX = "\n\nWork it out, then give the final answer in \\boxed{}."
TRLS_OWN_NAMES = ("prompt", "prompts", "completion", "completions", "completion_ids", "answer")
PROGRESS_EVERY = 50_000
_TOTAL = re.compile(r"\s*(grand |sub-?)?(totals?|sum|average):?\s*", re.IGNORECASE)
_WORKING = re.compile(r"\A.*^####", re.DOTALL | re.MULTILINE)  # in GSM8K, the answer follows that mark

Row = dict[str, Any]


def load_problems(
    source: str | Path,
    split: str = "train",
    *,
    subset: str = "",
    prompt_column: str = "",
    answer_column: str = "",
    prompt_suffix: str = "",
    system_prompt: str = "",
    own_reward: bool = False,
    also_boxed: bool = False,
    say: Say | None = None,
) -> list[Problem]:
    """Read a JSON Lines, JSON, CSV or Parquet file, or a data set on the Hub. docs/data.md has the rules.

    With `own_reward` the other columns are kept, and the set need have no answers unless `also_boxed` is set.
    `say` gets progress lines, and the names of columns that are left out.
    """
    boxed = also_boxed or not own_reward
    # A reward of one's own gets `final_answer` under that name.
    usual_answers = ("answer", "reward_model.ground_truth", *(["final_answer"] if boxed else []))
    reader = _RowReader(
        prompt_names=(_name(prompt_column),) if prompt_column else ("prompt", "problem", "question"),
        answer_names=(_name(answer_column),) if answer_column else usual_answers,
        suffix=prompt_suffix,
        own_reward=own_reward,
        system_prompt=system_prompt,
        boxed=boxed,
        needs_answers=bool(answer_column) or boxed,
    )
    problems = []
    for place, row in read_table(source, reader.prompt_names + reader.answer_names, split, subset):
        if _blank(row):
            continue
        problems.append(reader.read(row, f"{source}, {place}"))
        if say and len(problems) % PROGRESS_EVERY == 0:
            say(f"Read {len(problems):,} problems.")
    if not problems:
        raise InputError(f"{source} holds no problems.")
    if say and (unused := sorted(reader.unused - {"", "pass_rate"})):  # `filter` adds that one
        say(f"Columns that are not used: {', '.join(unused)}.")
    for problem in problems:  # TRL keeps them in Arrow, where every row has every column, with one type
        for name in reader.types:
            problem.setdefault(name, None)
        if reader.lists_answers and isinstance(problem["answer"], str):
            problem["answer"] = [problem["answer"]]
    return problems


def save_problems(problems: Sequence[Mapping[str, Any]], path: Path) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(problem) + "\n" for problem in problems)


@dataclass
class _RowReader:
    """Reads one set's rows in order, and refuses a row that is unusable or does not match those before it."""

    prompt_names: tuple[str, ...]
    answer_names: tuple[str, ...]
    suffix: str
    own_reward: bool
    system_prompt: str
    boxed: bool
    needs_answers: bool  # for an own reward, from the first row that has one

    def __post_init__(self) -> None:
        self.types: dict[str, Any] = {}  # of the columns kept for an own reward
        self.unused: set[str] = set()
        self.lists_answers = False
        self._first_unanswered = ""  # the complaint, should another row turn out to have an answer

    def read(self, row: Any, where: str) -> Problem:
        if not isinstance(row, dict):
            raise InputError(f"{where}: expected an object with a prompt and an answer.")
        prompt_key, prompt = _pick(row, self.prompt_names)
        answer_key, answer = _pick(row, self.answer_names)
        if answer_key and self._first_unanswered:
            raise InputError(self._first_unanswered)
        self.needs_answers |= bool(answer_key)
        by_default = len(self.prompt_names) > 1
        if by_default and _name(prompt_key) == "question" and isinstance(answer, str):
            answer = _WORKING.sub("", answer)
        used = (prompt_key, answer_key)
        try:
            _refuse_a_total(prompt or next(iter(row.values())), answer)
            problem: Problem = {"prompt": self._prompt(row, prompt_key, prompt)}
            if self.needs_answers:
                problem["answer"] = self._answer(row, answer)
            elif not self._first_unanswered:
                self._first_unanswered = f"{where}: {self._bad_answer(row, answer)}"
            if self.own_reward:
                problem |= self._other_columns(row, used)
            self.unused |= _unused(tuple(row), used, self.own_reward)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        return problem

    def _prompt(self, row: Row, key: str, prompt: Any) -> list[dict[str, Any]]:
        is_bare = _name(key) == "problem" or _name(key) in self.prompt_names[1:]
        if messages := to_messages(prompt, self.suffix, ASK_FOR_BOX if is_bare else ""):
            return with_system_prompt(messages, self.system_prompt)
        names = " or ".join(f"`{name}`" for name in reversed(self.prompt_names))
        found = _what_is_there(row, prompt, "prompt_column")
        raise InputError(f"needs {names}, as text or as messages with a role and a content. {found}")

    def _answer(self, row: Row, answer: Any) -> Any:
        if isinstance(answer, bool) and not self.boxed:
            return self._typed("answer", answer)
        texts = [_as_text(each) for each in (answer if isinstance(answer, list) else [answer])]
        if not texts or not all(texts):
            raise InputError(self._bad_answer(row, answer))
        if self.own_reward:
            self._typed("answer", "text")  # so that no other row has a boolean
        self.lists_answers |= isinstance(answer, list)
        return texts if isinstance(answer, list) else texts[0]

    def _bad_answer(self, row: Row, answer: Any) -> str:
        found = _what_is_there(row, answer, "answer_column")
        return f"`{self.answer_names[0]}` must be text, a number or a list of them, and not empty. {found}"

    def _other_columns(self, row: Row, used: tuple[str, str]) -> Row:
        others = {}
        for name, key in _keys_by_name(tuple(row)).items():
            if key not in used and name not in TRLS_OWN_NAMES:
                others[name] = self._typed(name, row[key])
        return others

    def _typed(self, name: str, value: Any) -> Any:
        try:
            value = plain(value)
            self.types[name] = merged_type(self.types.get(name), value)
        except ValueError as error:
            raise InputError(f"`{name}` {error}.") from None
        return value


@functools.lru_cache(maxsize=256)
def _name(key: str) -> str:
    return key.strip().lower()


@functools.lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {_name(key): key for key in keys}


@functools.lru_cache(maxsize=256)
def _unused(keys: tuple[str, ...], used: tuple[str, str], own_reward: bool) -> frozenset[str]:
    read = {_name(key).partition(".")[0] for key in used} | set(map(_name, used))
    left = (key for key in keys if _name(key) not in read)
    return frozenset(key for key in left if not own_reward or _name(key) in TRLS_OWN_NAMES)


def _pick(row: Any, names: Sequence[str]) -> tuple[str, Any]:
    """The first of these columns that the row fills, in any letter case. `a.b` may be the field b of the column a."""
    keys = _keys_by_name(tuple(row)) if isinstance(row, dict) else {}
    for name in names:
        if name in keys and row[keys[name]] not in (None, ""):
            return keys[name], row[keys[name]]
        outer, _, inner = name.partition(".")
        if inner and outer in keys:
            found, value = _pick(row[keys[outer]], [inner])
            if found:
                return name, value
    return "", None


def _blank(row: Any) -> bool:
    return isinstance(row, dict) and all(value in (None, "") for value in row.values())


def _refuse_a_total(label: Any, answer: Any) -> None:
    is_labelled = isinstance(label, str) and _TOTAL.fullmatch(label)
    if is_labelled and not any(map(str.isalpha, _as_text(answer))):  # in a word list, "sum" is a prompt
        raise InputError(f"{label.strip()!r} looks like a spreadsheet's total, and is no problem. Delete the row.")


def _as_text(value: Any) -> str:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return str(value).strip() if is_number or isinstance(value, str | Decimal) else ""


def _what_is_there(row: Row, value: Any, setting: str) -> str:
    if value is None:
        filled = sorted(key for key, each in row.items() if each not in (None, ""))
        return f"The row fills only {filled}. Fill it in, delete the row, or name another column with {setting}."
    by_column = all(isinstance(each, dict) for each in row.values())
    return f"It holds {value!r:.80}." + (' With pandas, save with orient="records".' if by_column else "")
