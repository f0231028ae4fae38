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
    ruler = _Ruler(tokenizer, room, options)
    lengths: list[int] = []
    for start in range(0, len(problems), BATCH):
        if say and start and start % PROGRESS_EVERY == 0:
            say(f"Measured {start:,} of {len(problems):,} prompts.")
        batch = problems[start : start + BATCH]
        try:
            lengths += ruler.lengths(batch)
        except Exception:  # a template may raise anything; one at a time, the problem can be named
            lengths += [_length(one, tokenizer, number, options) for number, one in enumerate(batch, start + 1)]
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length <= room]
    if not kept:
        raise InputError(
            f"No prompt fits: the shortest has {min(lengths)} tokens, and max_tokens={max_tokens} more must fit in "
            f"context={context}. Raise context or lower max_tokens."
        )
    return kept


class _Ruler:
    """Measures prompts. Tokenising one takes eight times as long as rendering it, so there are two short cuts.

    A byte-level tokenizer that adds nothing to the text gives at most a token a byte. And if it cuts the text before
    each word's space, a prompt's length is the sum of its words' lengths, which can be remembered.
    """

    def __init__(self, tokenizer: Any, room: int, options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = options | {"add_generation_prompt": True, "return_dict": False}
        self._room = room
        self._byte_level = _is_byte_level(tokenizer)
        self._by_words = self._byte_level and _cuts_at_words(tokenizer)
        self._word_length = functools.lru_cache(1 << 16)(self._count_tokens)

    def lengths(self, problems: Sequence[Problem]) -> list[int]:
        """Each prompt's length in tokens, or in bytes where that shows that it fits."""
        chats = [problem["prompt"] for problem in problems]
        apply = functools.partial(self._tokenizer.apply_chat_template, **self._options)
        if not self._byte_level:
            return [len(ids) for ids in apply(chats)]
        return [self._length(text) for text in apply(chats, tokenize=False)]

    def _length(self, text: str) -> int:
        size = len(text.encode())
        if size <= self._room and unicodedata.is_normalized("NFC", text):
            return size
        if self._by_words:
            return sum(map(self._word_length, _BEFORE_A_WORD.split(text)))
        return self._count_tokens(text)

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False))


def _length(problem: Problem, tokenizer: Any, number: int, options: dict[str, Any]) -> int:
    try:
        return len(prompt_ids(tokenizer, problem, **options))
    except Exception as error:
        raise InputError(f"Problem {number}: the model's chat template refuses it: {error}") from error


def _is_byte_level(tokenizer: Any) -> bool:
    """Whether it maps the text's bytes, at most put in Unicode's form NFC, to tokens. Qwen's and Llama 3's do."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.truncation or backend.padding:
        return False
    if tokenizer.sanitize_control_tokens or tokenizer.split_special_tokens:
        return False
    if type(backend.normalizer).__name__ not in ("NoneType", "NFC"):
        return False
    steps = [step for step in _steps(backend) if step["type"] != "Split"]
    return [(step["type"], step.get("add_prefix_space")) for step in steps] == [("ByteLevel", False)]


def _cuts_at_words(tokenizer: Any) -> bool:
    """Whether it cuts by GPT-2's pattern alone, and no added token can take in a space."""
    added = tokenizer.added_tokens_decoder.values()
    if any(token.rstrip or " " in token.content for token in added):
        return False
    return all(step.get("use_regex") for step in _steps(tokenizer.backend_tokenizer))


def _steps(backend: Any) -> list[dict[str, Any]]:
    """The steps that come before the model's vocabulary, but for the one that only sets digits apart."""
    if backend.pre_tokenizer is None:
        return []
    described = json.loads(backend.pre_tokenizer.__getstate__())
    return [step for step in described.get("pretokenizers", [described]) if step["type"] != "Digits"]
