"""Turns a data set's rows into the one shape the trainer uses: a chat `prompt` and its `answer`."""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from ..errors import InputError
from .lengths import Problem, Say, prompt_ids, that_fit
from .prompts import to_messages, with_system_prompt
from .tables import plain, read_table

__all__ = ["ASK_FOR_BOX", "Problem", "load_problems", "prompt_ids", "save_problems", "that_fit"]

ASK_FOR_BOX = "\n\nWork it out, then give the final answer in \\boxed{}."
TRLS_OWN_NAMES = ("prompt", "prompts", "completion", "completions", "completion_ids", "answer")
PROGRESS_EVERY = 50_000
_TOTAL = re.compile(r"\s*(grand |sub-?)?(totals?|sum|average):?\s*", re.IGNORECASE)
_WORKING = re.compile(r"\A.*^####", re.DOTALL | re.MULTILINE)  # in GSM8K, the answer follows that mark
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
) -> list[Problem]:
    """Read a JSON Lines, JSON, CSV or Parquet file, or a data set on the Hub. docs/data.md has the rules.

    With `own_reward` the other columns are kept, and the set need have no answers unless `also_boxed` is set.
    `say` gets progress lines, warnings, and the names of columns that are left out.
    """
    boxed = also_boxed or not own_reward
    # A reward of one's own gets `final_answer` under that name.
    usual_answers = ["answer", "reward_model.ground_truth", *(["final_answer"] if boxed else [])]
    answer_names = [_name(answer_column)] if answer_column else usual_answers
    prompt_names = [_name(prompt_column)] if prompt_column else ["prompt", "problem", "question"]
    problems: list[Problem] = []
    unused: set[str] = set()

    def read(row: Any) -> Problem:
        if not isinstance(row, dict):
            raise InputError("expected an object with a prompt and an answer.")
        prompt_key, prompt = _pick(row, prompt_names)
        answer_key, answer = _pick(row, answer_names)
        like_gsm8k = not prompt_column and _name(prompt_key) == "question"
        if like_gsm8k and isinstance(answer, str):
            answer = _WORKING.sub("", answer)
        _refuse_a_total(prompt or next(iter(row.values())), answer)
        is_bare = like_gsm8k or _name(prompt_key) == "problem"
        messages = to_messages(prompt, prompt_suffix, ASK_FOR_BOX if is_bare and ask_for_box else "")
        if not messages:
            names = " or ".join(f"`{name}`" for name in reversed(prompt_names))
            found = _what_is_there(row, prompt, "prompt_column")
            raise InputError(f"needs {names}, as text or as messages with a role and a content. {found}")
        problem: Problem = {"prompt": with_system_prompt(messages, system_prompt)}
        if answer_key:
            problem["answer"] = _answer(answer_key, answer, boxed)
        for name, key in _keys_by_name(tuple(row)).items():
            if key in (prompt_key, answer_key):
                continue
            if own_reward and name not in TRLS_OWN_NAMES:
                problem[name] = plain(row[key])
            elif not prompt_key.startswith(f"{name}.") and not answer_key.startswith(f"{name}."):
                unused.add(key)
        json.dumps(problem, ensure_ascii=False).encode()  # JSON can spell text that no tokenizer or record takes
        return problem

    needs_answers, first_unanswered = bool(answer_column) or boxed, ""
    for place, row in read_table(source, prompt_names + answer_names, split, subset):
        if isinstance(row, dict) and not _filled(row):
            continue
        try:
            problems.append(read(row))
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise InputError(f"{source}, {place}: {half!r} is half of a character, such as a cut emoji.") from None
        except ValueError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        if "answer" in problems[-1]:
            needs_answers = True
        elif not first_unanswered:
            first_unanswered = f"{place}: `{answer_names[0]}` is empty. {_what_is_there(row, None, 'answer_column')}"
        if needs_answers and first_unanswered:
            raise InputError(f"{source}, {first_unanswered}")
        if say and len(problems) % PROGRESS_EVERY == 0:
            say(f"Read {len(problems):,} problems.")
    if not problems:
        raise InputError(f"{source} holds no problems.")
    if say:
        _say_what_is_amiss(problems, unused, say)
    _make_alike(problems)
    return problems


def save_problems(problems: Sequence[Mapping[str, Any]], path: Path) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(problem) + "\n" for problem in problems)


def _answer(name: str, answer: Any, boxed: bool) -> Any:
    """Text, a number or a list of them becomes text as typed. All else is for an own reward, and stays as it is."""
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
    marks = [mark[0] for problem in problems if (mark := _TEMPLATED.search(problem["prompt"][-1]["content"]))]
    if marks:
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


def _filled(row: Row) -> list[str]:
    return [key for key, value in row.items() if value not in (None, "")]


def _refuse_a_total(label: Any, answer: Any) -> None:
    is_labelled = isinstance(label, str) and _TOTAL.fullmatch(label)
    if is_labelled and not any(map(str.isalpha, _as_text(answer))):  # in a word list, "sum" is a prompt
        raise InputError(f"{label.strip()!r} looks like a spreadsheet's total, and is no problem. Delete the row.")


def _as_text(value: Any) -> str:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return str(value).strip() if is_number or isinstance(value, str | Decimal) else ""


def _what_is_there(row: Row, value: Any, setting: str) -> str:
    if value is None:
        filled = sorted(_filled(row))
        return f"The row fills only {filled}. Fill it in, delete the row, or name another column with {setting}."
    by_column = all(isinstance(each, dict) for each in row.values())
    return f"It holds {value!r:.80}." + (' With pandas, save with orient="records".' if by_column else "")
