"""Where a model's reply ends, and the text that a reward sees: the same in training, checks and evaluation."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .templates import end_of_turn

_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
_CONTEXT = 4  # tokens of the prompt, which tell how a reply's first token is spaced


def stop_tokens(tokenizer: Any, generation_config: Any) -> tuple[int, ...]:
    """Every token that ends a reply: the tokenizer's, the model's, and the one with which its template ends a turn."""
    configured = generation_config.eos_token_id
    others = configured if isinstance(configured, list) else [configured]
    found = [tokenizer.eos_token_id, *others, end_of_turn(tokenizer)]
    return tuple(dict.fromkeys(token for token in found if token is not None))


def load_tokenizer(model: str, revision: str | None = None) -> tuple[Any, tuple[int, ...]]:
    """A model's tokenizer and its stop tokens."""
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(model, revision=revision)
    try:
        generation = GenerationConfig.from_pretrained(model, revision=revision)
    except OSError:  # the file is optional
        config = AutoConfig.from_pretrained(model, revision=revision)
        generation = GenerationConfig.from_model_config(config)
    return tokenizer, stop_tokens(tokenizer, generation)


def until_stop(ids: Sequence[int], stops: Collection[int]) -> list[int]:
    """The reply in a padded row, with its stop token."""
    end = next((place + 1 for place, token in enumerate(ids) if token in stops), len(ids))
    return list(ids[:end])


def as_written(
    tokenizer: Any,
    ids: Sequence[int],
    stops: Collection[int],
    prompt_ids: Sequence[int] = (),
) -> str:
    """The reply to its last space, without its stop token.

    Decoded alone, it could lose a space at its start.
    """
    words = ids[:-1] if ids and ids[-1] in stops else ids
    context = list(prompt_ids[-_CONTEXT:])
    before = tokenizer.decode(context, clean_up_tokenization_spaces=False)
    return tokenizer.decode([*context, *words], clean_up_tokenization_spaces=False).removeprefix(before)


def reply_text(tokenizer: Any, ids: Sequence[int], stops: Collection[int]) -> str:
    """The reply as a message holds it, which is trimmed."""
    return as_written(tokenizer, ids, stops).strip()


def without_thoughts(text: str) -> str:
    """A closing tag that is left over had its opening tag in the prompt."""
    return _THOUGHT.sub("", text).rpartition("</think>")[2]


def final_text(messages: Sequence[Mapping[str, Any]]) -> str:
    """The model's last word. A conversation that broke off at a tool call has none."""
    last = messages[-1]
    return "" if last.get("role") == "tool" or last.get("tool_calls") else last["content"]


def as_text(messages: Sequence[Mapping[str, Any]]) -> str:
    """For records and error messages. One message is its content, and several get their roles."""
    if len(messages) == 1:
        return _said(messages[0])
    return "\n\n".join(f"{message['role']}: {_said(message)}" for message in messages)


def _said(message: Mapping[str, Any]) -> str:
    thought = message.get("reasoning_content")
    parts = [f"<think>{thought}</think>"] if thought else []
    parts.append(str(message["content"]))
    for call in message.get("tool_calls") or []:
        function = call.get("function", call)
        arguments = json.dumps(function.get("arguments"), ensure_ascii=False)
        parts.append(f"{function.get('name')}({arguments})")
    return "\n".join(filter(None, parts))
