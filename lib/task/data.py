"""Turns a data set's rows into the one shape the trainer uses: a chat `prompt` and a text `answer`."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from ..errors import InputError
from .tables import Number, read_table

ASK_FOR_BOX = "\n\nWork it out, then give the final answer in \\boxed{}."
TRLS_OWN_NAMES = ("prompt", "prompts", "completion", "completions", "completion_ids", "answer")

Problem = dict[str, Any]  # `prompt`, `answer`, and for a reward of one's own any other column


def load_problems(
    source: str | Path,
    split: str = "train",
    *,
    subset: str = "",
    prompt_column: str = "",
    answer_column: str = "",
    prompt_suffix: str = "",
    own_reward: bool = False,
) -> list[Problem]:
    """Read a JSON Lines, JSON, CSV or Parquet file, or a data set on the Hub. docs/your-project.md has the rules.

    With `own_reward` the other columns are kept, and the set need have no answers.
    """
    prompts = [prompt_column] if prompt_column else ["prompt", "problem"]
    answers = [answer_column] if answer_column else ["answer", "reward_model.ground_truth"]
    known = [name.strip().lower() for name in prompts + answers]
    rows = [(f"{source}, {place}", row) for place, row in read_table(source, known, split, subset) if not _blank(row)]
    if not rows:
        raise InputError(f"{source} holds no problems.")
    answered = not own_reward or answer_column or any(_pick(row, answers)[0] for _, row in rows)
    problems = []
    for where, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{where}: expected an object with a prompt and an answer.")
        (prompt_name, prompt), (answer_name, answer) = _pick(row, prompts), _pick(row, answers)
        suffix = prompt_suffix or (ASK_FOR_BOX if prompt_name.strip().lower() == "problem" else "")
        problem: Problem = {"prompt": _messages(prompt, suffix)}
        if not problem["prompt"]:
            raise InputError(
                f"{where}: needs {_either(prompts[::-1])}, as text or as messages with a role and a content. "
                + _what_is_there(row, prompt, "prompt_column")
            )
        if answered:
            problem["answer"] = _answer(answer)
            if not problem["answer"]:
                raise InputError(
                    f"{where}: `{answers[0]}` must be text or a number, and not empty. "
                    + _what_is_there(row, answer, "answer_column")
                )
        if own_reward:
            others = {key.strip().lower(): value for key, value in row.items() if key not in (prompt_name, answer_name)}
            problem |= {key: _plain(value) for key, value in others.items() if key not in TRLS_OWN_NAMES}
        problems.append(problem)
    return _as_a_table(problems, [where for where, _ in rows]) if own_reward else problems


def save_problems(problems: Sequence[Mapping[str, Any]], path: Path) -> None:
    path.write_text("".join(json.dumps(problem) + "\n" for problem in problems))


def prompt_ids(tokenizer: Any, problem: Problem) -> list[int]:
    """The tokens TRL sends to a replica for this problem."""
    return tokenizer.apply_chat_template(problem["prompt"], add_generation_prompt=True, return_dict=False)


def that_fit(problems: Sequence[Problem], tokenizer: Any, context: int, max_tokens: int) -> list[Problem]:
    """Leave out prompts with no room for a whole completion: a replica would refuse one, and that ends the run."""
    lengths = []
    for number, problem in enumerate(problems, 1):
        try:
            lengths.append(len(prompt_ids(tokenizer, problem)))
        except Exception as error:  # a template may raise anything
            raise InputError(f"Problem {number}: the model's chat template refuses it: {error}") from error
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length + max_tokens <= context]
    if not kept:
        raise InputError(
            f"No prompt fits: the shortest has {min(lengths)} tokens, and max_tokens={max_tokens} more must fit in "
            f"context={context}. Raise context or lower max_tokens."
        )
    return kept


def _blank(row: Any) -> bool:
    return isinstance(row, dict) and all(value is None or value == "" for value in row.values())


def _what_is_there(row: dict[str, Any], value: Any, setting: str) -> str:
    if value is None:
        return f"The row has {sorted(row)}; {setting} names another."
    by_column = isinstance(value, dict) and all(isinstance(each, dict) for each in row.values())
    return f"It holds {value!r:.80}." + (' With pandas, save with orient="records".' if by_column else "")


def _either(names: Sequence[str]) -> str:
    return " or ".join(f"`{name}`" for name in names)


def _pick(row: Any, names: Sequence[str]) -> tuple[str, Any]:
    """The first of these columns that the row fills, in any letter case. `a.b` may be the field b of the column a."""
    keys = {key.strip().lower(): key for key in row} if isinstance(row, dict) else {}
    for name in (name.strip().lower() for name in names):
        if name in keys and row[keys[name]] not in (None, ""):
            return keys[name], row[keys[name]]
        outer, _, inner = name.partition(".")
        if inner and outer in keys and (value := _pick(row[keys[outer]], [inner])[1]) is not None:
            return name, value
    return "", None


def _answer(value: Any) -> str:
    usable = isinstance(value, str | Decimal) or (type(value) in (int, float) and math.isfinite(value))
    return str(value).strip() if usable else ""


def _messages(prompt: Any, suffix: str) -> list[dict[str, str]]:
    if isinstance(prompt, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", prompt):
        prompt = _written_out(prompt)
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt.strip() + suffix}] if prompt.strip() else []
    fields = ("role", "content")
    messages = [{key: _pick(m, [key])[1] for key in fields} for m in prompt] if isinstance(prompt, list) else []
    if not all(isinstance(value, str) for message in messages for value in message.values()):
        return []
    return [{"role": message["role"].strip().lower(), "content": str(message["content"])} for message in messages]


def _written_out(cell: str) -> Any:
    """Messages in a CSV cell: JSON, or Python's notation as pandas writes it."""
    with contextlib.suppress(ValueError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError):
        # Messages that came from Parquet are a NumPy array, which prints no commas.
        return ast.literal_eval(re.sub(r"\}\s+(?=\{'(role|content)':)", "},", cell.strip()))
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _as_a_table(problems: list[Problem], places: list[str]) -> list[Problem]:
    """Give every problem every column. TRL keeps them in Arrow, where a column has one type."""
    import pyarrow

    names = list(dict.fromkeys(name for problem in problems for name in problem))
    for name in names:
        kind = pyarrow.schema([])
        for where, problem in zip(places, problems, strict=True):
            try:
                own = pyarrow.schema({name: pyarrow.scalar(problem.get(name)).type})
                kind = pyarrow.unify_schemas([kind, own], promote_options="permissive")
            except (pyarrow.ArrowException, OverflowError) as error:
                raise InputError(f"{where}: `{name}` must have one type in every row ({error}).") from None
    return [{name: problem.get(name) for name in names} for problem in problems]
