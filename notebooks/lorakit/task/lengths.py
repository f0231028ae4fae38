"""Finds the prompts that leave room for a whole completion, without tokenising more of them than it must."""

import functools
import json
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import InputError

BATCH = 256
PROGRESS_EVERY = 100 * BATCH
MOST_LEFT_OUT = 0.1  # with more, what is left is another data set than the user believes
CHARACTERS_AT_ONCE = 200_000  # tokenising takes some 250 bytes of memory for each

Problem = dict[str, Any]  # `prompt`, `answer`, and for a reward of one's own any other column
Say = Callable[[str], object]


def prompt_ids(tokenizer: Any, problem: Problem, **options: Any) -> list[int]:
    """The tokens TRL sends to a replica for this problem."""
    return tokenizer.apply_chat_template(problem["prompt"], add_generation_prompt=True, return_dict=False, **options)


def that_fit(
    problems: Sequence[Problem],
    tokenizer: Any,
    context: int,
    max_tokens: int,
    say: Say | None = None,
    most_left_out: float = MOST_LEFT_OUT,
    **options: Any,
) -> list[Problem]:
    """Leave out prompts with no room for a completion, which a replica would refuse.

    `options` are the template's.
    """
    room = context - max_tokens
    lengths: list[int] = []
    is_byte_level = _is_byte_level(tokenizer)
    for start in range(0, len(problems), BATCH):
        if say and start and start % PROGRESS_EVERY == 0:
            say(f"Measured {start:,} of {len(problems):,} prompts.")
        batch = problems[start : start + BATCH]
        try:
            lengths += _lengths(batch, tokenizer, room, is_byte_level, options)
        except Exception:  # a template may raise anything; one at a time, the problem can be named
            for number, problem in enumerate(batch, start + 1):
                _refuse_if_it_raises(problem, tokenizer, number, options)
            raise
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length <= room]
    if len(problems) - len(kept) > most_left_out * len(problems) or not kept:
        raise InputError(_too_long(sorted(lengths), context, max_tokens))
    return kept


def _too_long(lengths: list[int], context: int, max_tokens: int) -> str:
    count = sum(length + max_tokens > context for length in lengths)
    enough = lengths[-1 - int(MOST_LEFT_OUT * len(lengths))] + max_tokens
    cure = f"context={enough} fits them all"
    if enough < lengths[-1] + max_tokens:
        cure = f"context={enough} fits nine in ten, which is enough, and about {lengths[-1] + max_tokens} fits all"
    return (
        f"{count:,} of the {len(lengths):,} prompts leave no room for {max_tokens=} in {context=}. "
        f"The shortest has {lengths[0]} tokens. Raise context or lower max_tokens: {cure}."
    )


def _lengths(
    batch: Sequence[Problem], tokenizer: Any, room: int, is_byte_level: bool, options: dict[str, Any]
) -> list[int]:
    """In tokens.

    A length may be overstated if it fits all the same, and is an estimate if it is huge.
    """
    chats = [problem["prompt"] for problem in batch]
    apply = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False, **options)
    texts = apply(chats, tokenize=False)
    if is_byte_level and (sizes := _sizes_in_bytes(texts, room)):
        return sizes
    if sum(map(len, texts)) <= CHARACTERS_AT_ONCE:
        return [len(ids) for ids in apply(chats)]
    estimates = [_length_if_huge(text, tokenizer, room) for text in texts]
    return [estimate or len(apply(chat)) for estimate, chat in zip(estimates, chats, strict=True)]


def _length_if_huge(text: str, tokenizer: Any, room: int) -> int:
    """An estimate from the text's start, if that alone has twice too many tokens. Otherwise 0."""
    size = CHARACTERS_AT_ONCE // 4
    while size < len(text):
        tokens = len(tokenizer.encode(text[:size], add_special_tokens=False, verbose=False))
        if tokens > 2 * room:
            return tokens * len(text) // size
        size *= 2
    return 0


def _sizes_in_bytes(texts: list[str], room: int) -> list[int]:
    """Empty, unless they show that all the texts fit. Tokenising is the slow part."""
    sizes = [len(text.encode()) for text in texts]
    return sizes if max(sizes) <= room and unicodedata.is_normalized("NFC", "\n".join(texts)) else []


def _refuse_if_it_raises(
    problem: Problem,
    tokenizer: Any,
    number: int,
    options: dict[str, Any],
) -> None:
    try:
        prompt_ids(tokenizer, problem, tokenize=False, **options)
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
    all_steps = described.get("pretokenizers", [described])
    steps = [step for step in all_steps if step["type"] not in ("Digits", "Split")]
    mappings = [(step["type"], step.get("add_prefix_space")) for step in steps]
    return keeps_text and keeps_specials and mappings == [("ByteLevel", False)]
