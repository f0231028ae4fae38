"""Finds the prompts that leave room for a whole completion, without tokenising more of them than it must."""

import json
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import InputError

BATCH = 256
PROGRESS_EVERY = 100 * BATCH

Problem = dict[str, Any]  # `prompt`, `answer`, and for a reward of one's own any other column
Say = Callable[[str], object]


def prompt_ids(tokenizer: Any, problem: Problem) -> list[int]:
    """The tokens TRL sends to a replica for this problem."""
    return tokenizer.apply_chat_template(problem["prompt"], add_generation_prompt=True, return_dict=False)


def that_fit(
    problems: Sequence[Problem], tokenizer: Any, context: int, max_tokens: int, say: Say | None = None
) -> list[Problem]:
    """Leave out prompts with no room for a whole completion: a replica would refuse one, and that ends the run."""
    room = context - max_tokens
    surely_fits = room if _at_most_a_token_a_byte(tokenizer) else 0
    lengths: list[int] = []
    for start in range(0, len(problems), BATCH):
        if say and start and start % PROGRESS_EVERY == 0:
            say(f"Measured {start:,} of {len(problems):,} prompts.")
        batch = problems[start : start + BATCH]
        try:
            lengths += _lengths(batch, tokenizer, surely_fits)
        except Exception:  # a template may raise anything; one at a time, the problem can be named
            lengths += [_length(problem, tokenizer, number) for number, problem in enumerate(batch, start + 1)]
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length <= room]
    if not kept:
        raise InputError(
            f"No prompt fits: the shortest has {min(lengths)} tokens, and max_tokens={max_tokens} more must fit in "
            f"context={context}. Raise context or lower max_tokens."
        )
    return kept


def _lengths(problems: Sequence[Problem], tokenizer: Any, surely_fits: int) -> list[int]:
    """Each prompt's length in tokens, or in bytes if that is at most `surely_fits`."""
    chats = [problem["prompt"] for problem in problems]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    lengths = [len(text.encode()) for text in texts]
    unsure = [
        index
        for index, text in enumerate(texts)
        if lengths[index] > surely_fits or not unicodedata.is_normalized("NFC", text)
    ]
    if unsure:
        chats = [chats[index] for index in unsure]
        tokens = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        for index, ids in zip(unsure, tokens, strict=True):
            lengths[index] = len(ids)
    return lengths


def _length(problem: Problem, tokenizer: Any, number: int) -> int:
    try:
        return len(prompt_ids(tokenizer, problem))
    except Exception as error:
        raise InputError(f"Problem {number}: the model's chat template refuses it: {error}") from error


def _at_most_a_token_a_byte(tokenizer: Any) -> bool:
    """True of a byte-level tokenizer that adds nothing to text in Unicode's form NFC, such as Qwen's or Llama 3's."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.pre_tokenizer is None or type(backend.normalizer).__name__ not in ("NoneType", "NFC"):
        return False
    described = json.loads(backend.pre_tokenizer.__getstate__())
    steps = [step for step in described.get("pretokenizers", [described]) if step["type"] not in ("Split", "Digits")]
    return [(step["type"], step.get("add_prefix_space")) for step in steps] == [("ByteLevel", False)]
