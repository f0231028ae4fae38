"""Where a model's reply ends, and the text that a reward sees: the same in training, checks and evaluation."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any


def stop_tokens(tokenizer: Any, generation_config: Any) -> tuple[int, ...]:
    """Every token at which vLLM ends a reply. Gemma 3 and Phi-3.5 have more than the tokenizer's own."""
    others = generation_config.eos_token_id
    found = [tokenizer.eos_token_id, *(others if isinstance(others, list) else [others])]
    return tuple(dict.fromkeys(token for token in found if token is not None))


def load_tokenizer(model: str) -> tuple[Any, tuple[int, ...]]:
    """A model's tokenizer and its stop tokens."""
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(model)
    try:
        generation = GenerationConfig.from_pretrained(model)
    except OSError:  # the file is optional
        generation = GenerationConfig.from_model_config(AutoConfig.from_pretrained(model))
    return tokenizer, stop_tokens(tokenizer, generation)


def until_stop(ids: Sequence[int], stops: Collection[int]) -> list[int]:
    """The reply in a padded row, with its stop token."""
    end = next((place + 1 for place, token in enumerate(ids) if token in stops), len(ids))
    return list(ids[:end])


def reply_text(tokenizer: Any, ids: Sequence[int], stops: Collection[int]) -> str:
    words = ids[:-1] if ids and ids[-1] in stops else ids
    return tokenizer.decode(words).strip()


def as_text(messages: Sequence[Mapping[str, Any]]) -> str:
    """For records and error messages. One message is its content, and several get their roles."""
    if len(messages) == 1:
        return _said(messages[0])
    return "\n\n".join(f"{message['role']}: {_said(message)}" for message in messages)


def _said(message: Mapping[str, Any]) -> str:
    parts = [f"<think>{message['reasoning_content']}</think>"] if message.get("reasoning_content") else []
    parts.append(str(message["content"]))
    for call in message.get("tool_calls") or []:
        function = call.get("function", call)
        parts.append(f"{function.get('name')}({json.dumps(function.get('arguments'), ensure_ascii=False)})")
    return "\n".join(filter(None, parts))
