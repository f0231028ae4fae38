"""Turns a data set's rows into the one shape the trainer uses: a chat `prompt` and its `answer`."""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from ..errors import InputError
from .lengths import Problem, Say, prompt_ids, that_fit
from .prompts import Message, to_messages, with_system_prompt
from .tables import plain, read_table

__all__ = ["ASK_FOR_BOX", "Problem", "load_problems", "prompt_ids", "save_problems", "that_fit"]

ASK_FOR_BOX = "\n\nWork it out, then give the final answer in \\boxed{}."
TRLS_OWN_NAMES = ("prompt", "prompts", "completion", "completions", "completion_ids", "answer")
PROGRESS_EVERY = 50_000
_TOTAL = re.compile(r"\s*(grand |sub-?)?(totals?|sum|average):?\s*", re.IGNORECASE)
# In GSM8K, the answer follows that mark.
_WORKING = re.compile(r"\A.*^####", re.DOTALL | re.MULTILINE)
_TEMPLATED = re.compile(
    r"<[|｜](?:im_start|start_header_id|start|user|assistant|User|Assistant)[|｜]>|<start_of_turn>|<\|turn>|\[INST\]"
    r"|### Response:|User:(?s:.*)Assistant:|Human:(?s:.*)Assistant:|USER:(?s:.*)ASSISTANT:"
)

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
    ask_for_box: bool = True,
    empty_prompts: bool = False,
) -> list[Problem]:
    """Read a JSON Lines, JSON, CSV or Parquet file, or a data set on the Hub. docs/data.md has the rules.

    With `own_reward` the other columns are kept, and the set need have no answers unless
    `also_boxed` is set. `empty_prompts` is for an environment, which may write the whole prompt.
    `say` gets progress lines, warnings, and the names of columns that are left out.
    """
    reader = _RowReader(
        prompt_column=prompt_column,
        answer_column=answer_column,
        prompt_suffix=prompt_suffix,
        system_prompt=system_prompt,
        keeps_columns=own_reward,
        boxed=also_boxed or not own_reward,
        ask_for_box=ask_for_box,
        empty_prompts=empty_prompts,
    )
    problems: list[Problem] = []
    needs_answers = bool(answer_column) or reader.boxed
    first_unanswered = ""
    for place, row in read_table(source, reader.prompt_names + reader.answer_names, split, subset):
        if isinstance(row, dict) and not _filled(row) and not (row and empty_prompts):
            continue
        try:
            problems.append(reader.read(row))
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise InputError(f"{source}, {place}: {half!r} is half of a character, such as a cut emoji.") from None
        except ValueError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        if "answer" in problems[-1]:
            needs_answers = True
        elif not first_unanswered:
            found = _what_is_there(row, None, "answer_column")
            first_unanswered = f"{place}: `{reader.answer_names[0]}` is empty. {found}"
        if needs_answers and first_unanswered:
            raise InputError(f"{source}, {first_unanswered}")
        if say and len(problems) % PROGRESS_EVERY == 0:
            say(f"Read {len(problems):,} problems.")
    if not problems:
        raise InputError(f"{source} holds no problems.")
    _make_alike(problems)
    if say:
        _say_what_is_amiss(problems, reader.unused, say)
    return problems


@dataclass
class _RowReader:
    """Makes a problem of each row, and gathers in `unused` the columns that nothing will see."""

    prompt_column: str
    answer_column: str
    prompt_suffix: str
    system_prompt: str
    keeps_columns: bool
    boxed: bool
    ask_for_box: bool
    empty_prompts: bool
    unused: set[str] = field(default_factory=set)

    @functools.cached_property
    def prompt_names(self) -> list[str]:
        return [_name(self.prompt_column)] if self.prompt_column else ["prompt", "problem", "question"]

    @functools.cached_property
    def answer_names(self) -> list[str]:
        if self.answer_column:
            return [_name(self.answer_column)]
        usual = ["answer", "reward_model.ground_truth"]
        # A reward of one's own gets final_answer as a column.
        return [*usual, "final_answer"] if self.boxed else usual

    def read(self, row: Any) -> Problem:
        if not isinstance(row, dict):
            raise InputError("expected an object with a prompt and an answer.")
        prompt_key, prompt = _pick(row, self.prompt_names)
        answer_key, answer = _pick(row, self.answer_names)
        is_question = _name(prompt_key) == "question"
        like_gsm8k = is_question and isinstance(answer, str) and bool(_WORKING.match(answer))
        if like_gsm8k:
            answer = _WORKING.sub("", answer)
        _refuse_a_total(prompt or next(iter(row.values())), answer)

        found_a_question = is_question and not self.prompt_column
        is_bare = like_gsm8k or found_a_question or _name(prompt_key) == "problem"
        problem: Problem = {"prompt": self._messages(row, prompt, is_bare)}
        if answer_key:
            problem["answer"] = _answer(answer_key, answer, self.boxed)
        problem |= self._other_columns(row, prompt_key, answer_key)
        # JSON can spell text that no tokenizer or record takes.
        json.dumps(problem, ensure_ascii=False).encode()
        return problem

    def _messages(self, row: Row, prompt: Any, is_bare: bool) -> list[Message]:
        request = ASK_FOR_BOX if is_bare and self.ask_for_box else ""
        messages = to_messages(prompt, self.prompt_suffix, request, self.empty_prompts)
        if self.empty_prompts and prompt is None and set(map(_name, row)) & set(self.prompt_names):
            messages = to_messages("", self.prompt_suffix, may_be_empty=True)
        if not messages:
            names = " or ".join(f"`{name}`" for name in reversed(self.prompt_names))
            found = _what_is_there(row, prompt, "prompt_column")
            raise InputError(f"needs {names}, as text or as messages with a role and a content. {found}")
        return with_system_prompt(messages, self.system_prompt)

    def _other_columns(self, row: Row, *taken: str) -> Row:
        kept = {}
        for name, key in _keys_by_name(tuple(row)).items():
            is_the_empty_prompt = name in self.prompt_names and row[key] in (None, "")
            if key in taken or (is_the_empty_prompt and self.empty_prompts):
                continue
            if self.keeps_columns and name not in TRLS_OWN_NAMES:
                kept[name] = plain(row[key])
            elif not any(each.startswith(f"{name}.") for each in taken):
                self.unused.add(key)
        return kept


def save_problems(problems: Sequence[Mapping[str, Any]], path: Path) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(problem) + "\n" for problem in problems)


def _answer(name: str, answer: Any, boxed: bool) -> Any:
    """Text, a number or a list of them becomes text as typed.

    All else is for an own reward, and stays as it is.
    """
    texts = [_as_text(each) for each in (answer if isinstance(answer, list) else [answer])]
    if texts and all(texts):
        return texts if isinstance(answer, list) else texts[0]
    complaint = f"`{name}` must be text, a number or a list of them, and not empty. It holds {answer!r:.80}."
    if not isinstance(answer, dict | list | bool):
        raise InputError(complaint)
    if boxed:
        raise InputError(f"{complaint} Replace `boxed` with a reward of your own, or set answer_column={name}.FIELD.")
    return plain(answer)


def _make_alike(problems: list[Problem]) -> None:
    """A reward is called with the same columns for every problem, and accepted answers are always or never a list."""
    columns = dict.fromkeys(name for problem in problems for name in problem)
    lists_answers = {type(problem.get("answer")) for problem in problems} == {str, list}
    for problem in problems:
        for name in columns:
            problem.setdefault(name, None)
        if lists_answers and isinstance(problem["answer"], str):
            problem["answer"] = [problem["answer"]]


def _say_what_is_amiss(problems: list[Problem], unused: set[str], say: Say) -> None:
    if names := sorted(unused - {"", "pass_rate"}):  # `filter` adds that one
        say(f"Columns that are not used: {', '.join(names)}.")
    if "tools" in {*problems[0], *map(_name, unused)}:
        say("The model never sees the column `tools`. It is offered only the recipe's tools and environment.")
    last_messages = (problem["prompt"][-1]["content"] for problem in problems)
    marks = [mark[0] for mark in map(_TEMPLATED.search, last_messages) if mark]
    if marks:  # those of the model's own template are refused, once it is known
        say(
            f"Warning: {len(marks):,} of the prompts seem to hold a chat template already, as in {marks[0][:40]!r}, "
            "and the model's own would go around it. Keep only the user's words, and put the rest in system_prompt."
        )


def _name(key: str) -> str:
    return key.strip().lower()


@functools.lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {_name(key): key for key in keys}


def _pick(row: Any, names: Sequence[str]) -> tuple[str, Any]:
    """The first of these columns that the row fills, in any letter case.

    `a.b` may be the field b of the column a.
    """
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


def _filled(row: Row) -> list[str]:
    return [key for key, value in row.items() if value not in (None, "")]


def _refuse_a_total(label: Any, answer: Any) -> None:
    is_labelled = isinstance(label, str) and _TOTAL.fullmatch(label)
    # In a word list, "sum" is a prompt.
    if is_labelled and not any(map(str.isalpha, _as_text(answer))):
        raise InputError(f"{label.strip()!r} looks like a spreadsheet's total, and is no problem. Delete the row.")


def _as_text(value: Any) -> str:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return str(value).strip() if is_number or isinstance(value, str | Decimal) else ""


def _what_is_there(row: Row, value: Any, setting: str) -> str:
    if value is None:
        filled = sorted(_filled(row))
        return f"The row fills only {filled}. Fill it in, delete the row, or name another column with {setting}."
    by_column = all(isinstance(each, dict) for each in row.values())
    cure = ' With pandas, save with orient="records".' if by_column else ""
    return f"It holds {value!r:.80}.{cure}"
