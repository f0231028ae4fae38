"""The built-in reward for short answers in words: the F1 score of SQuAD (Rajpurkar et al., 2016)."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .reward import _last_word

ARTICLES = ("a", "an", "the")


def overlap(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """1 for the answer and nothing else, less for each word that is added or missing, and 0 for no word of it."""
    rewards = []
    for messages, golds in zip(completions, answer, strict=True):
        accepted = golds if isinstance(golds, list) else [golds]
        rewards.append(max(_f1(_words(_last_word(messages)), _words(str(gold))) for gold in accepted))
    return rewards


def _words(text: str) -> Counter[str]:
    words = re.findall(r"\w+", text.casefold())
    return Counter([word for word in words if word not in ARTICLES] or words)  # "A" may be the whole answer


def _f1(said: Counter[str], wanted: Counter[str]) -> float:
    return 2 * (said & wanted).total() / max(1, said.total() + wanted.total())
