"""Finds the prompts that leave room for a whole completion, without tokenising more of them than it must."""

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import InputError

BATCH = 256
PROGRESS_EVERY = 100 * BATCH
_BEFORE_A_WORD = re.compile(r"(?= )(?<=\S)")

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
    measure = _ruler(tokenizer, room, options)
    lengths: list[int] = []
    for start in range(0, len(problems), BATCH):
        if say and start and start % PROGRESS_EVERY == 0:
            say(f"Measured {start:,} of {len(problems):,} prompts.")
        batch = problems[start : start + BATCH]
        try:
            lengths += measure([problem["prompt"] for problem in batch])
        except Exception:  # a template may raise anything; one at a time, the problem can be named
            lengths += [_length(one, tokenizer, number, options) for number, one in enumerate(batch, start + 1)]
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length <= room]
    if not kept:
        raise InputError(
            f"No prompt fits: the shortest has {min(lengths)} tokens, and max_tokens={max_tokens} more must fit in "
            f"context={context}. Raise context or lower max_tokens."
        )
    return kept


def _ruler(tokenizer: Any, room: int, options: dict[str, Any]) -> Callable[[list[Any]], list[int]]:
    """Gives each chat's length in tokens, or in bytes where that shows that it fits: tokenising is the slow part.

    A byte-level tokenizer that adds nothing to the text gives at most a token a byte. And if it cuts the text before
    each word's space, a prompt's length is the sum of its words' lengths, which can be remembered.
    """
    apply = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False, **options)
    byte_level, by_words = _short_cuts(tokenizer)
    if not byte_level:
        return lambda chats: [len(ids) for ids in apply(chats)]

    def tokens(text: str) -> int:
        return len(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False))

    def length(text: str) -> int:
        size = len(text.encode())
        if size <= room and unicodedata.is_normalized("NFC", text):
            return size
        return sum(map(tokens_of_word, _BEFORE_A_WORD.split(text))) if by_words else tokens(text)

    tokens_of_word = functools.lru_cache(1 << 16)(tokens)
    return lambda chats: [length(text) for text in apply(chats, tokenize=False)]


def _length(problem: Problem, tokenizer: Any, number: int, options: dict[str, Any]) -> int:
    try:
        return len(prompt_ids(tokenizer, problem, **options))
    except Exception as error:
        raise InputError(f"Problem {number}: the model's chat template refuses it: {error}") from error


def _short_cuts(tokenizer: Any) -> tuple[bool, bool]:
    """Whether it maps the text's bytes, at most put in Unicode's form NFC, to tokens, as Qwen's and Llama 3's do.

    And whether it cuts by GPT-2's pattern alone, with no added token that can take in a space.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.truncation or backend.padding or backend.pre_tokenizer is None:
        return False, False
    keeps_text = type(backend.normalizer).__name__ in ("NoneType", "NFC")
    keeps_specials = not (tokenizer.sanitize_control_tokens or tokenizer.split_special_tokens)
    described = json.loads(backend.pre_tokenizer.__getstate__())
    steps = [step for step in described.get("pretokenizers", [described]) if step["type"] != "Digits"]
    mappings = [(step["type"], step.get("add_prefix_space")) for step in steps if step["type"] != "Split"]
    byte_level = keeps_text and keeps_specials and mappings == [("ByteLevel", False)]
    joins_words = any(token.rstrip or " " in token.content for token in tokenizer.added_tokens_decoder.values())
    return byte_level, not joins_words and all(step.get("use_regex") for step in steps)
