"""Tells the words that change a number, as in 9 million, from its unit, as in 9 metres."""

import re
import unicodedata

# Long words, which take many endings
_STEMS = """
    hundred thousand dozen hundert tausend dutzend honderd duizend tusen douzaine docena tysi tisíc
    million millón millon milhão milhõe milion milión miljoen miljon milyon
    milliard miliard miljard milyar miliar billion billón billon bilhão bilhõe bilion
    trillion trillón trilhão trilhõe quadrillion lakh crore
    тыс миллион миллиард триллион мільйон мільярд тисяч εκατομμ χιλιάδ
    ألف الف آلاف مليون ملايين مليار هزار میلیون میلیارد אלף אלפים מיליון מיליארד
    हज़ार हजार लाख करोड अरब হাজার লাখ কোটি พัน หมื่น แสน ล้าน
"""
# Short ones, with which a unit may begin: mil and mile
_WHOLE_WORDS = """
    mio mrd mln mld bn mil mila mille cien cientos bin ribu juta
    nghìn ngàn triệu tỷ млн млрд सौ 백 천 만 억 조
"""
_ANY_STEM = "|".join(_STEMS.split())
_ANY_WHOLE_WORD = "|".join(_WHOLE_WORDS.split())
_KOREAN = "^[백천만억조]"  # the unit follows with no space
_WORD = re.compile(rf"\b(?:{_ANY_STEM})|\b(?:{_ANY_WHOLE_WORD})(?!\w)|{_KOREAN}", re.IGNORECASE)
# 千米 is a kilometre, where 千 alone is a thousand.
_PREFIXED_UNIT = re.compile(r"[千百兆][米克瓦卡焦帕赫伏牛欧歐升]|千字[节節]|兆字[节節]")
_PART_OF_A_NUMBER = "半多余餘"  # a half, and "more than"


def holds_a_magnitude(text: str) -> bool:
    """Of what follows a number. Unicode knows the values of Chinese and Japanese numerals."""
    text = _PREFIXED_UNIT.sub("", text)
    is_numeral = any(each.isalpha() and unicodedata.numeric(each, 0) > 0 for each in text)
    return is_numeral or any(each in text for each in _PART_OF_A_NUMBER) or bool(_WORD.search(text))
