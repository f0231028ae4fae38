import string

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lorakit.errors import InputError
from lorakit.task.gold import check_gold_answers
from lorakit.task.reward import is_correct

# The gold answer, then what is boxed.
RIGHT = r"""
4.5e33 | 4.5 \times 10^{33} | 45 \cdot 10^{32} | 4.5E+33
1e-5 | 0.00001 | 10^{-5} | \frac{1}{100000}
70000 | 70\,000 | 70,000 | 70{,}000 | 70 000 | \$70,\!000.00 | \textbf{70000} | $70000$
(1e-5, 2) | (0.00001, 2)
\frac{1}{2^{99}} | 2^{-99}
\frac{2}{3} | 0.666667 | 0.6666666666666666 | 4/6
0.30000000000000004 | 0.3
\sqrt{3+2\sqrt{2}} | 1+\sqrt2 | 2.414214
18 | x=18 | 9+9=18 | f(2) = 18 | 18 \text{ eggs} | 18 eggs | 18cm | 18.
10\% | 10 | 0.1 | 10 percent
listen | \text{Listen} | Listen.
\text{October 30} | October 30 | \text{October } 30
\text{(A)} | A | (A)
\sqrt{2} s | s\sqrt{2}
\frac{1}{2} bh | \frac{hb}{2}
3 | 3rd
\dfrac{2469}{20,\!000} | \frac{2469}{20000}
\frac{8-7x}{6} | \frac{8-7x}{6} units
xy | yx | x \cdot y
2 x | 2x | x+x
a + b + c | c+b+a
5 m | 5 | 5\text{ m} | 5\,\mathrm{m} | 5.0 meters | 5m
32\text{ square cm} | 32 \text{ cm}^2 | 32 cm² | 32
9.8 m/s^2 | 9.80 \, \text{m/s}^2
2\pi \text{ cm} | 2\pi | 2\pi cm | \pi \cdot 2 \text{ centimeters}
60^\circ | 60° | 60 \text{ degrees}
1103_6 | 1103_{6} | 1103
2024-01-05 | \text{2024-01-05} | 2024/1/5
8\!:\!34 \text{ p.m.} | 8:34 PM | 08:34
3:4 | \frac{3}{4}
9 | 9个 | 9千米 | 9\text{千克} | 9 人 | 9개 | 9 Äpfel | 9 метров | 9 किलो | 9 miles | 9 mm | 9 cents | 9 millimeters
9千米 | 9 | 9 \text{千米}
9万 | 9 \text{万}
\frac{1}{2} | 0.5米 | \frac{1}{2}米
-2 \text{ or } -12 | -12, -2
"""
WRONG = r"""
2.88 \times 10^{-19} | 3.88 \times 10^{-19} | 2.88e-18 | 0 | \frac{3}{10^{19}}
\frac{1}{2^{99}} | \frac{1}{2^{98}} | 0 | 0.0
10^{-20}x | 2 \cdot 10^{-20}x
(0.0000001, 1) | (0.0000002, 1)
\frac{1}{3} | 0.33 | 0.3333334
1000001 | 1e6
1e-5 | e-5
18 | 17=18 | x=17=18 | 9+8=18 | 18 \text{ million} | 18 \text{ or more} | 18x | 18i
listen | silent | \text{silent} | s \cdot ilent
ABC | CBA
no | on
cat, dog | act, god
5 m | 5 km | 5km | 5\text{ km} | 5 m^2 | 5 \text{ ms}
5 mW | 5 MW
9 | 9\text{亿} | 9万 | 9万元 | 9千 | 9千万 | 9个半 | 9만 | 9만원 | 9 Millionen | 9 \text{ Mio.} | 9 millones | 9 mil
9 | 9 Million | 9 млн | 9 тысяч | 9 लाख | 9 lakh | 9 dozen | 9 مليون | 9k | 9 \text{ billion dollars}
9万 | 9 | 9亿
9 million | 9 | 9 billion
9千米 | 9米
30^\circ C | 30^\circ F
\$5 | 5 \text{ cents}
2s | 2 | 2t
1103_6 | 1103_7
2024-01-05 | 2024-05-01 | 2018
1/2/2024 | 2/4/2024
5 May | 5 June | 5
9:24 | 3:08
8:34 \text{ p.m.} | 8:34 \text{ a.m.}
"""


def pairs(table):
    rows = [line.split(" | ") for line in table.strip().splitlines()]
    return [(gold, answer) for gold, *answers in rows for answer in answers]


def accepted(gold, answer):
    return is_correct(f"\\boxed{{{answer}}}", gold)


def test_other_spellings_of_the_answer_are_accepted():
    assert [pair for pair in pairs(RIGHT) if not accepted(*pair)] == []


def test_other_answers_are_not():
    assert [pair for pair in pairs(WRONG) if accepted(*pair)] == []


FORMS = r"""# | -0.# | 0.0000000# | #.5e-30 | 1.# \times 10^{40} | 2 \times 10^{-#} | \frac{1}{#} | \frac{#}{7^{40}}
 | (0.000000#, 1) | x = 1.00000# | \sqrt{#} \cdot 10^{-25} | # km | 0.#\% | 2024-01-# | 7_{#} | \text{May #}"""


@given(st.sampled_from(FORMS.split("| ")), st.text("123456789", min_size=1, max_size=4), st.data())
def test_a_changed_digit_is_never_accepted(form, digits, data):
    place = data.draw(st.integers(0, len(digits) - 1))
    digit = data.draw(st.sampled_from(string.digits.replace(digits[place], "")))
    changed = digits[:place] + digit + digits[place + 1 :]
    assert not accepted(form.replace("#", digits).strip(), form.replace("#", changed).strip())


@given(st.integers(1, 10**40), st.integers(-300, 300), st.integers(0, 40), st.integers(1, 9))
def test_a_number_is_known_in_any_notation_and_to_its_last_digit(digits, power, place, change):
    gold = f"{digits}e{power}"
    assert accepted(gold, f"{digits}0 \\times 10^{{{power - 1}}}")
    assert not accepted(gold, f"{digits + change * 10**place}e{power}")


@given(
    st.sampled_from(["#", r"\text{#}", "the #", "#, 3", r"5 \text{ #}", "5 #"]),
    st.text(string.ascii_lowercase + "éж", min_size=3, max_size=9),
    st.data(),
)
def test_a_shuffled_word_is_never_accepted(form, word, data):
    shuffled = "".join(data.draw(st.permutations(word)))
    assume(shuffled != word)
    assert not accepted(form.replace("#", word), form.replace("#", shuffled))


def doubtful_answers(answers):
    """Among many plain ones."""
    return check_gold_answers([*answers, *["1"] * 100])


@pytest.mark.parametrize(
    "gold", ["#### 73", "Ans. 73", "**73**", "<answer>73</answer>", "**Final answer:** 73", "The answer is 73", "{73"]
)
def test_even_one_gold_answer_that_the_right_value_cannot_earn_is_refused(gold):
    assert not accepted(gold, "73")
    with pytest.raises(InputError, match=r"^1 of the answers"):
        doubtful_answers([["7", gold]])


@pytest.mark.parametrize("gold", ["She has 18 eggs left over.", "1250,5", '{"target": 24}'])
def test_a_set_with_over_a_tenth_of_doubtful_answers_is_refused(gold):
    assert len(check_gold_answers([gold, *"123456789"])) == 1
    with pytest.raises(InputError, match=r"^2 of the answers"):
        check_gold_answers([gold, gold, *"123456789"])


def test_gold_answers_that_are_prose_or_have_two_readings_are_counted():
    clear = ["7", "1,234", "1, 2", "0,1", "(1,25)", r"\text{two lines}", "a + b + c + d", r"\pi \cdot \sin x \cos y"]
    assert doubtful_answers(clear) == []
    doubtful = ["1250,5", "1 234", "1.250,5", "01/02/2024", "She has 18 eggs left over."]
    numbers, dates, prose = doubtful_answers(iter([*clear, "31/01/2024", *doubtful]))
    assert dates.startswith("1 of the answers, such as '01/02/2024'")
    assert numbers.startswith("3 of the answers, such as '1250,5'") and "'She has 18" in prose


def test_gold_answers_with_a_label_or_a_short_sentence_around_the_value_are_counted():
    never_matched = ["The total is 1108.", "Total: 1108", "**In all:** 1108", "It is 1108", "She has $1108"]
    assert not any(accepted(gold, "1108") for gold in never_matched)
    clear = ["October 30", "5 square meters", "New York", "x = 5", "8:34 PM", "3:4", r"\text{Route 66}", r"\{1, 2\}"]
    assert doubtful_answers(clear) == []
    prose, objects = doubtful_answers([*never_matched, "Choice: B", ["7", '{"target": 24}']])
    assert prose.startswith("6 of the answers") and "a reward of your own" in objects


def test_points_that_may_mark_thousands_are_counted_unless_other_answers_have_decimals():
    (doubt,) = doubtful_answers(["506", "1.655", "12.000.000"])
    assert doubt.startswith("2 of the answers, such as '1.655', are read as decimals")
    assert doubtful_answers(["506", "1.655", "0.125"]) == []
