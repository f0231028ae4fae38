"""The built-in reward `brief`, for an answer in words, in any script."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from .replies import final_text, without_thoughts

SPARE_WORDS = 5
LONG_WINDED = 0.25

# Where no space sets a word apart, an answer is sought letter by letter. Korean joins particles to
# its words.
_LETTERS_IN_A_WORD = {
    **dict.fromkeys(["CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "HANGUL"], 2),
    **dict.fromkeys(["THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"], 3),
}
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
# Reads the kinds of a text's characters, as `_kind` gives them. C++ and C# are not C.
_WORD = re.compile(r"(?<![a0])-?0+(?:[.,]0+)*|a[a0m]*(?:[+#]+(?![a0]))?|字m*")


def brief(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """1 for a reply that holds the answer and at most five other words, 0.25 for a longer one, and 0 without it."""
    rewards = []
    for messages, golds in zip(completions, answer, strict=True):
        said = _words(without_thoughts(final_text(messages)))
        accepted = golds if isinstance(golds, list) else [golds]
        rewards.append(max(_brevity(said, _words(gold)) for gold in accepted))
    return rewards


def _brevity(said: list[str], wanted: list[str]) -> float:
    if f" {' '.join(wanted)} " not in f" {' '.join(said)} ":
        return 0.0
    spare = round(_length(said) - _length(wanted), 3)
    return 1.0 if spare <= SPARE_WORDS else LONG_WINDED


def _words(text: str) -> list[str]:
    """A number is one word, with its sign and its decimals.

    A word keeps its accents and vowel signs.
    """
    text = unicodedata.normalize("NFKC", text).replace("İ", "i").replace("−", "-").casefold()
    kinds = "".join(map(_kind, text))
    words = [text[found.start() : found.end()] for found in _WORD.finditer(kinds)]
    return [_by_value(word) for word in words] or text.split()


def _kind(character: str) -> str:
    """0 for a digit, m for a mark, a for a letter, and 字 for a letter that stands alone."""
    if character.isdecimal():
        return "0"
    if unicodedata.category(character).startswith("M"):
        return "m"
    if character.isalnum():
        return "字" if _script(character) in _LETTERS_IN_A_WORD else "a"
    return character


def _script(character: str) -> str:
    return unicodedata.name(character, "").partition(" ")[0]


def _length(words: list[str]) -> float:
    return sum(1 / _LETTERS_IN_A_WORD.get(_script(word[0]), 1) for word in words)


def _by_value(word: str) -> str:
    """One spelling for 1,250 and 1250.0, in any digits."""
    if not _NUMBER.fullmatch(word):
        return word
    digits = format(Decimal(word.replace(",", "")), "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
