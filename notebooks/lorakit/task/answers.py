"""Reads an answer as a number, a date, words, or a value with a unit. It knows no algebra.

math-verify takes `listen` for a product and a date for a difference, and drops units, so those are
settled here.
"""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from .magnitudes import holds_a_magnitude

_RESPELLINGS: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(r"(?<=\d)(?:,\\!\s*|\{,\})(?=\d{3}(?!\d))"), ""),
    (re.compile(r"\\!\s*|(?<!\\)\$(?!\d[^$]*$)|\\[()]|\\displaystyle"), ""),
    (re.compile(r"(?<!\\)\\[,;: ]|~|\s"), " "),
    (re.compile(r"^\s*\\(?:text|math)(?:bf|rm|it)?\{([-\d.,/: ]+)\}\s*$"), r"\1"),
    (re.compile(r"\{,\}"), ","),
    (re.compile("−"), "-"),
    (re.compile(r"(?<![\d.])\d{1,3}(?: \d{3})+(?![\d/])"), lambda number: number[0].replace(" ", "")),
    (re.compile(r"\^ *(?:\\circ|\{\\circ\})"), "°"),
    # 1e-5 is a number only where it stands alone: in e^2-2e+1 it is not.
    (re.compile(r"((?:^|[,(\[=]) *-?[\d.]+)[eE]\+?(-?\d+)(?= *(?:$|[,)\]]|\\text)| \w)"), r"\1\\times10^{\2}"),
]
_FONT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) *"
_NUMBER = re.compile(
    r"([-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?)"
    r"(?: *(?:\\times|\\cdot|[×*]) *10\^(?:\{([-+]?\d{1,5})\}|(\d)))?"
)
# Also ranges, versions and phone numbers.
_DATE = re.compile(r"\d+-\d+|\d+([-/.:])\d+\1\d+(?:[-/.:T ]\d+)*Z?")
_CLOCK = re.compile(r"\d\d?:\d\d")
_WORD = re.compile(r"(?<![\w\\])[^\W\d_]{2,}")
_OPERATOR = re.compile(r"[\\^_=+*<>|]|[\d)] *[-/] *\w|/ *\d")
_NOT_WORDS = re.compile(r"and|or|pi|inf(?:inity)?|sqrt|(?:arc)?(?:sin|cos|tan)h?|log|ln|exp|ab|mn|pq|xy")

# Spellings of one unit. Any other unit is compared as it is written, less a plural's s.
_SPELLINGS = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    in inch inche | ft foot feet | yd yard | mi mile | mph | kph
    mg milligram | g gram | kg kilogram | lb pound | oz ounce
    mL ml milliliter millilitre | L l liter litre
    s sec second | min minute | h hr hour | am AM | pm PM
    ° deg degree | $ dollar | € euro
    ^2 sq square ² | ^3 cu cubic ³ | / per | th st nd rd
"""
_SAME_UNIT = {
    spelling: spellings.split()[0] for spellings in re.split(r"[|\n]", _SPELLINGS) for spelling in spellings.split()
}
_UNIT_TOKEN = re.compile(r"\^-?\d|[^\W\d²³]+|\d+|\S")
_UNIT_START = re.compile(rf"(?<=[\d}})\]a-z]) *{_FONT}\{{|(?:(?<=[\d}}])|(?<=\\pi)) *[^\W\d]|[°€]")
_UNIT = re.compile(r"_\d+|(?:[^\W\d_]|[°€/. ]|\^-?\d)+")
_PART_OF_THE_VALUE = re.compile(
    r"^[ie]$|\b(?:or|not|half|percent(?:age)?"
    r"|January|February|March|April|May|June|July|August|September|October|November|December)s?\b"
)


def tidy(text: str) -> str:
    """One spelling for what differs only in typesetting."""
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip().removesuffix(".").strip()


def same_as_written(answer: str, gold: str) -> bool | None:
    """The verdict on two tidy answers without units, or None if it takes mathematics."""
    answer_number, gold_number = _number(answer), _number(gold)
    if answer_number is not None and gold_number is not None:
        return _same_number(answer_number, gold_number)
    answer, gold = _without_fonts(answer), _without_fonts(gold)
    if _DATE.fullmatch(gold) or (_CLOCK.fullmatch(gold) and ":" in answer):
        return _date_parts(answer) == _date_parts(gold)
    if _words(gold):
        return _text_parts(answer) == _text_parts(gold)
    if answer.split() == gold.split():
        return True
    if holds_a_magnitude(answer) or holds_a_magnitude(gold):  # math-verify would drop it
        return _text_parts(answer) == _text_parts(gold)
    return None


def without_units(answer: str, gold: str) -> tuple[str, str] | None:
    """The values of two tidy answers, or None if their units differ.

    Either may leave its unit out.
    """
    has_unit = any(_split_unit(text)[1] for text in (answer, gold))
    answer, answer_unit = _split_unit(answer, expected=has_unit)
    gold, gold_unit = _split_unit(gold, expected=has_unit)
    if answer_unit and gold_unit and answer_unit != gold_unit:
        return None
    return answer, gold


def _number(text: str) -> Decimal | None:
    if match := _NUMBER.fullmatch(text):
        return Decimal(f"{match[1].replace(',', '')}e{match[2] or match[3] or 0}")
    return None


def _same_number(answer: Decimal, gold: Decimal) -> bool:
    """Equal, or the gold answer correctly rounded, which may change it by a thousandth at most."""
    last_place = Decimal(1).scaleb(int(answer.as_tuple().exponent))
    return abs(answer - gold) <= min(last_place / 2, abs(gold) / 1000, Decimal("1e-6"))


def _without_fonts(text: str) -> str:
    return re.sub(_FONT + r"\{([^{}]*)\}", r"\1", text).strip()


def _without_marks(text: str) -> str:
    """`\\w` does not match the vowel signs of Hindi or Thai."""
    return "".join(each for each in text if not unicodedata.category(each).startswith("M"))


def _words(text: str) -> bool:
    """Whether the text holds a word, and nothing that makes it a formula."""
    return not _OPERATOR.search(text) and not all(map(_NOT_WORDS.fullmatch, _WORD.findall(text)))


def _text_parts(text: str) -> list[str]:
    return re.findall(r"\d+(?:\.\d+)*|[^\s.,()'\"]", text.casefold())


def _date_parts(text: str) -> list[str]:
    return [part.strip().lstrip("0") for part in re.split(r"[-/.:]", text)]


def _split_unit(text: str, expected: bool = False) -> tuple[str, list[str]]:
    """The value, and the unit as a list of standard spellings.

    A number's base counts as its unit.
    """
    if currency := re.match(r"\\?([$€£]) *", text):
        value, unit = _split_unit(text[currency.end() :], expected)
        return value, unit or [currency[1]]
    for start in _UNIT_START.finditer(text, max(0, len(text) - 80)):
        value = text[: start.start()]
        if unit := _unit(text[start.start() :], value, expected):
            return value, unit
    return text, []


def _unit(written: str, value: str, expected: bool) -> list[str]:
    """What is written after the value, as a unit. Empty if it is none."""
    plain = re.sub(r"[{}]", "", _without_fonts(written)).replace("\\cdot", " ").strip()
    if not _UNIT.fullmatch(_without_marks(plain)) or _words(_without_fonts(value)):
        return []
    if _PART_OF_THE_VALUE.search(plain) or holds_a_magnitude(plain):
        return []
    tokens = _UNIT_TOKEN.findall(plain.replace(".", ""))
    if not tokens or value.count("{") != value.count("}"):
        return []
    is_set_as_text = re.match(" *" + _FONT, written)
    set_apart = expected or written[0] == " "
    if not is_set_as_text and not _is_unit(tokens[0], value, set_apart):
        return []
    unit = [_standard(token) for token in tokens]
    if unit[0] in ("^2", "^3"):  # square cm is cm^2
        unit[:2] = reversed(unit[:2])
    return unit


def _is_unit(letters: str, value: str, set_apart: bool) -> bool:
    """Whether bare letters after a value are a unit.

    They are in 2 s, 2km and 2 eggs, but not in 2s, 2 x or 2xy.
    """
    # A script with no capitals, in which no variable is written.
    if unicodedata.category(letters[0]) == "Lo":
        return True
    after_a_number = set_apart and _number(value) is not None
    if len(letters) == 1 and letters.isalpha():
        return after_a_number and letters in "mgshlLCFJKNVWA"
    if letters == "_":
        return value.lstrip("-").isalnum()
    if _standard(letters) in _SAME_UNIT:
        return True
    is_long_word = set_apart and len(letters) > 3
    return (after_a_number or is_long_word) and not _NOT_WORDS.fullmatch(letters)


def _standard(token: str) -> str:
    # In a short symbol each letter counts: ms, mW, MW.
    if len(token) > 3 or token in ("hrs", "lbs"):
        token = token.lower().removesuffix("s")
    return _SAME_UNIT.get(token, token)
