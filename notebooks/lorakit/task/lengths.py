"""Finds the prompts that leave room for a whole completion, without tokenising more of them than it must."""

import functools
import json
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import InputError

BATCH = 256
PROGRESS_EVERY = 100 * BATCH

Problem = dict[str, Any]  # `prompt`, `answer`, and for a reward of one's own any other column
Say = Callable[[str], object]


def prompt_ids(tokenizer: Any, problem: Problem, **options: Any) -> list[int]:
    """The tokens TRL sends to a replica for this problem."""
    return tokenizer.apply_chat_template(problem["prompt"], add_generation_prompt=True, return_dict=False, **options)


def that_fit(
    problems: Sequence[Problem], tokenizer: Any, context: int, max_tokens: int, say: Say | None = None, **options: Any
) -> list[Problem]:
    """Leave out prompts with no room for a completion, which a replica would refuse. `options` are the template's."""
    room = context - max_tokens
    apply = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False, **options)
    is_byte_level = _is_byte_level(tokenizer)
    lengths: list[int] = []
    for start in range(0, len(problems), BATCH):
        if say and start and start % PROGRESS_EVERY == 0:
            say(f"Measured {start:,} of {len(problems):,} prompts.")
        batch = problems[start : start + BATCH]
        try:
            chats = [problem["prompt"] for problem in batch]
            sizes = _sizes_in_bytes(apply(chats, tokenize=False), room) if is_byte_level else []
            lengths += sizes or map(len, apply(chats))
        except Exception:  # a template may raise anything; one at a time, the problem can be named
            lengths += [_length(one, tokenizer, number, options) for number, one in enumerate(batch, start + 1)]
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length <= room]
    if not kept:
        cause = f"the shortest has {min(lengths)} tokens, and max_tokens={max_tokens} more must fit in {context=}"
        raise InputError(f"No prompt fits: {cause}. Raise context or lower max_tokens.")
    return kept


def _sizes_in_bytes(texts: list[str], room: int) -> list[int]:
    """Empty, unless they show that all the texts fit. Tokenising is the slow part."""
    sizes = [len(text.encode()) for text in texts]
    return sizes if max(sizes) <= room and unicodedata.is_normalized("NFC", "\n".join(texts)) else []


def _length(problem: Problem, tokenizer: Any, number: int, options: dict[str, Any]) -> int:
    try:
        return len(prompt_ids(tokenizer, problem, **options))
    except Exception as error:
        raise InputError(f"Problem {number}: the model's chat template refuses it: {error}") from error


def _is_byte_level(tokenizer: Any) -> bool:
    """Whether it gives at most one token for each byte of a text in Unicode's form NFC, as Qwen's and Llama 3's do."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.truncation or backend.padding or backend.pre_tokenizer is None:
        return False
    keeps_text = type(backend.normalizer).__name__ in ("NoneType", "NFC")
    keeps_specials = not (tokenizer.sanitize_control_tokens or tokenizer.split_special_tokens)
    described = json.loads(backend.pre_tokenizer.__getstate__())
    steps = [step for step in described.get("pretokenizers", [described]) if step["type"] not in ("Digits", "Split")]
    mappings = [(step["type"], step.get("add_prefix_space")) for step in steps]
    return keeps_text and keeps_specials and mappings == [("ByteLevel", False)]
