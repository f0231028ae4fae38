"""Reads problems into the one shape the trainer uses: a chat `prompt` and a text `answer`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from ..errors import InputError

ASK_FOR_BOX = "\n\nWork it out, then give the final answer in \\boxed{}."


class Problem(TypedDict):
    prompt: list[dict[str, str]]
    answer: str


def load_problems(source: str | Path, split: str = "train") -> list[Problem]:
    """Read a JSON Lines file, or a data set on the Hub.

    A row has `prompt` (text or chat messages, used as it is) or `problem` (text, to which the request for a boxed
    answer is added), and `answer` or `reward_model.ground_truth`.
    """
    path = Path(source)
    rows = _file_rows(path) if path.is_file() else _hub_rows(str(source), split)
    problems = [_problem(row, f"{source}, {place}") for place, row in rows]
    if not problems:
        raise InputError(f"{source} holds no problems.")
    return problems


def save_problems(problems: Sequence[Mapping[str, Any]], path: Path) -> None:
    path.write_text("".join(json.dumps(problem) + "\n" for problem in problems))


def prompt_ids(tokenizer: Any, problem: Problem) -> list[int]:
    """The tokens TRL sends to a replica for this problem."""
    return tokenizer.apply_chat_template(problem["prompt"], add_generation_prompt=True, return_dict=False)


def that_fit(problems: Sequence[Problem], tokenizer: Any, context: int, max_tokens: int) -> list[Problem]:
    """Leave out prompts with no room for a whole completion: a replica would refuse one, and that ends the run."""
    lengths = [len(prompt_ids(tokenizer, problem)) for problem in problems]
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length + max_tokens <= context]
    if not kept:
        raise InputError(
            f"No prompt fits: the shortest has {min(lengths)} tokens, and max_tokens={max_tokens} more must fit in "
            f"context={context}. Raise context or lower max_tokens."
        )
    return kept


def _file_rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as JSON Lines in UTF-8.") from None
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                # Numbers stay as typed: 1.50 must not become 1.5.
                yield f"line {number}", json.loads(line, parse_int=str, parse_float=str)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{path}, line {number}: not JSON ({error.msg}). The file must hold one JSON object a line."
                ) from None


def _hub_rows(name: str, split: str) -> Iterator[tuple[str, Any]]:
    if name.lower().endswith((".jsonl", ".json", ".csv", ".parquet")):
        raise InputError(f"There is no file {name}.")
    from datasets import load_dataset

    try:
        dataset = load_dataset(name, split=split)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is not a file, and reading it as a Hub data set failed: {error}") from error
    for number, row in enumerate(dataset, 1):
        yield f"row {number}", row


def _problem(row: Any, where: str) -> Problem:
    if not isinstance(row, dict):
        raise InputError(f"{where}: expected an object with a prompt and an answer.")
    row = {key.strip().lower(): value for key, value in row.items()}
    answer = row.get("answer")
    if answer is None and isinstance(row.get("reward_model"), dict):
        answer = row["reward_model"].get("ground_truth")
    if type(answer) not in (str, int, float) or not str(answer).strip():
        raise InputError(f"{where}: `answer` must be text or a number, and not empty. The row has {sorted(row)}.")
    prompt, problem = row.get("prompt"), row.get("problem")
    if prompt is None and isinstance(problem, str) and problem.strip():
        prompt = problem + ASK_FOR_BOX
    if isinstance(prompt, str) and prompt.strip():
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise InputError(
            f"{where}: needs `problem` (text) or `prompt` (text, or messages with a role and a content). "
            f"The row has {sorted(row)}."
        )
    return {"prompt": [{"role": m["role"], "content": m["content"]} for m in prompt], "answer": str(answer)}


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
