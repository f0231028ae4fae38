"""The built-in reward for answers in words."""

import re
from collections.abc import Sequence
from typing import Any

from .reward import _last_word

SPARE_WORDS = 5
LONG_WINDED = 0.25


def brief(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """1 for a reply that holds the answer and at most five other words, 0.25 for a longer one, and 0 without it."""
    rewards = []
    for messages, golds in zip(completions, answer, strict=True):
        accepted = golds if isinstance(golds, list) else [golds]
        rewards.append(max(_score(_words(_last_word(messages)), _words(gold)) for gold in accepted))
    return rewards


def _score(said: list[str], wanted: list[str]) -> float:
    if f" {' '.join(wanted)} " not in f" {' '.join(said)} ":
        return 0.0
    return 1.0 if len(said) <= len(wanted) + SPARE_WORDS else LONG_WINDED


def _words(text: str) -> list[str]:
    """A number is one word, with its sign and its decimals."""
    return re.findall(r"(?<!\w)-?\d+(?:[.,]\d+)*|\w+", text.casefold()) or text.split()
