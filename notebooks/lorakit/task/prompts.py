"""Turns a data set's prompt cell into chat messages."""

import ast
import contextlib
import json
import re
import sys
from typing import Any

from ..errors import InputError
from .tables import plain

Message = dict[str, Any]

_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_THE_MODELS_ROLES = ("assistant", "model", "gpt", "bot")


def to_messages(
    prompt: Any,
    suffix: str,
    suffix_for_text: str = "",
    may_be_empty: bool = False,
) -> list[Message]:
    """The messages, or none if the cell is no prompt.

    `suffix_for_text` serves plain text that has no other suffix.
    """
    if isinstance(prompt, str) and _WRITTEN_OUT.match(prompt):
        prompt = _read_written_out(prompt)
    if isinstance(prompt, str) and (prompt.strip() or may_be_empty):
        return [{"role": "user", "content": prompt.strip() + (suffix or suffix_for_text)}]
    if not isinstance(prompt, list):
        return []
    messages = [_message(each) for each in prompt]
    if not messages or not all(messages):
        return []
    if not may_be_empty and not any(message["content"] for message in messages):
        return []
    if messages[-1]["role"] in _THE_MODELS_ROLES:
        raise InputError("the prompt ends in the assistant's reply, which the model is to write. Remove that message.")
    asked = [message for message in messages if message["role"] == "user"]
    if suffix and not asked:
        raise InputError("prompt_suffix goes on the last message with the role `user`, and this prompt has none.")
    # The prompts that `filter` saves have it already.
    if suffix and not asked[-1]["content"].endswith(suffix):
        asked[-1]["content"] += suffix
    return messages


def with_system_prompt(messages: list[Message], text: str) -> list[Message]:
    first = {"role": "system", "content": text}
    if not text or messages[0] == first:  # the prompts that `filter` saves have it already
        return messages
    if messages[0]["role"] == "system":
        raise InputError("the prompt has a system message of its own. Remove it, or leave system_prompt empty.")
    return [first, *messages]


def _message(written: Any) -> Message:
    if not isinstance(written, dict):
        return {}
    fields = {key.strip().lower(): value for key, value in written.items() if isinstance(key, str)}
    role, content, calls = fields.get("role"), fields.get("content"), fields.get("tool_calls")
    if calls and content is None:
        content = ""
    if isinstance(content, list):
        content = "".join(map(_text_of, content))  # as chat templates join them
    if not role or not isinstance(role, str) or not isinstance(content, str):
        return {}
    message: Message = {"role": sys.intern(role.strip().lower()), "content": str(content)}
    if message["role"] == "tool":
        message |= {key: str(fields[key]) for key in ("name", "tool_call_id") if fields.get(key)}
    if calls:
        message["tool_calls"] = plain(calls)
    return message


def _text_of(part: Any) -> str:
    is_text = isinstance(part, dict) and part.get("type", "text") == "text"
    if not is_text or not isinstance(part.get("text"), str):
        raise InputError(f"only text can be trained on, and a message has the part {part!r:.80}. Remove it.")
    return part["text"]


def _read_written_out(cell: str) -> Any:
    """Messages in a CSV cell: JSON, or Python's notation as pandas writes it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # Messages that came from Parquet are a NumPy array, which prints no commas.
        return ast.literal_eval(re.sub(r"\}\s+(?=\{'(role|content)':)", "},", cell.strip()))
    return None
