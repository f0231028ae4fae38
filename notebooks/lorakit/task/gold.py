"""Checks a data set's answers before the boxed reward is trusted with them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import InputError
from .reward import last_boxed

ANY, A_TENTH, NEVER = 0.0, 0.1, 1.0


class Doubt(NamedTuple):
    """A kind of gold answer that a right reply may fail to match."""

    pattern: re.Pattern[str]
    complaint: str
    # A share of the answers. Fewer may be meant as they stand, and draw a warning.
    refused_above: float


_MARKED = re.compile(
    r"####|^\*\*.+\*\*\.?$|^`.+`$|<(\w+)>.*</\1>"
    r"|^\W*(?:the )?(?:final )?(?:ans|answer|result|solution|答案?)\W*(?:[.:：=]| is )\W*\w",
    re.IGNORECASE | re.DOTALL,
)
_TWO_NUMBERS = re.compile(  # 1250,5 and 1.250,5 and 1 234, but not 1,234 or the list 0,1
    r"^-?(?:(?!\d{1,3},\d{3}$|\d,\d$)\d+,\d+|\d{1,3}(?:\.\d{3})+,\d+|\d+(?:\s\d+)+(?:[.,]\d+)?)$"
)
_GROUPED_BY_POINTS = re.compile(r"^-?[1-9]\d{0,2}(?:\.\d{3})+$")
_TWO_DATES = re.compile(r"^(?:0?\d|1[0-2])([/.-])(?:0?\d|1[0-2])\1\d\d(?:\d\d)?$")
_PROSE = re.compile(
    # Four words, with little between them.
    r"(?<![\w\\])(?:[^\W\d_]{2,}[,.;:]?\s+(?:\S+\s+)?){3}[^\W\d_]{2}"
    # Total: 4, She has 4.
    r"|^\W*(?:[^\W\d_]{2,} )*[^\W\d_]{2,}(?::[\s\d*]| is | are | [^\W\d_]{2,} \W{0,2}\d)"
)
_OBJECT = re.compile(r"""^\[?\{\s*["']""")

_DOUBTS = (
    Doubt(_MARKED, "have a label or markup, so a reply that boxes the value earns 0; keep the value alone", ANY),
    Doubt(_TWO_NUMBERS, "can be read as one number or two; write a number as 1250.5, and a list as 1250, 5", A_TENTH),
    Doubt(_GROUPED_BY_POINTS, "are read as decimals; if the points mark thousands, remove them", NEVER),
    Doubt(_TWO_DATES, "are dates that can be read day first or month first; a reply must use the same order", NEVER),
    Doubt(_PROSE, "are prose, which `boxed` accepts only word for word; keep the value alone, or use `brief`", A_TENTH),
    Doubt(_OBJECT, "are objects written as text, which need a reward of your own", A_TENTH),
)


def check_gold_answers(answers: Iterable[str | list[str]]) -> list[str]:
    """Raises InputError if right replies would earn nothing.

    Returns a warning for each lesser doubt.
    """
    golds = [gold for answer in answers for gold in ([answer] if isinstance(answer, str) else answer)]
    texts = [gold for gold in golds if not gold.isalnum()]
    if unboxable := [text for text in texts if not _can_be_boxed(text)]:
        raise InputError(_sentence(unboxable, "cannot be put in \\boxed{}; balance their braces"))

    with_points = [text for text in texts if "." in text]
    if not all(map(_GROUPED_BY_POINTS.match, with_points)):  # beside 0.5, 1.250 is a decimal too
        texts = [text for text in texts if not _GROUPED_BY_POINTS.match(text)]
    warnings = []
    for doubt in _DOUBTS:
        found = list(filter(doubt.pattern.search, texts))
        if len(found) > doubt.refused_above * len(golds):
            raise InputError(_sentence(found, doubt.complaint))
        if found:
            warnings.append(_sentence(found, doubt.complaint))
    return warnings


def _can_be_boxed(gold: str) -> bool:
    return "\\boxed" in gold or last_boxed(f"\\boxed{{{gold} }}") == gold.strip()


def _sentence(found: list[str], complaint: str) -> str:
    return f"{len(found):,} of the answers, such as {found[0][:60]!r}, {complaint}."
