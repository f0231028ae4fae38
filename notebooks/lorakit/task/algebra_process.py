"""Compares answers with math-verify, one JSON line at a time.

`algebra.py` runs this file as a child process.
"""

import json
import signal
import sys
from dataclasses import replace
from decimal import Decimal
from typing import Any
from unittest.mock import patch

from math_verify import LatexExtractionConfig, parse, verify
from math_verify.grader import get_pct_val, sympy_numeric_eq
from sympy import Basic, Eq, Expr, Float, Function, Number, Rational

# Units are gone by now, and math-verify would take the t of 2t for one.
_KEEPING_UNITS = replace(LatexExtractionConfig().normalization_config, units=False)
_LATEX = LatexExtractionConfig(normalization_config=_KEEPING_UNITS)


def equivalent(answer: str, gold: str) -> bool:
    """Whether two answers without units are equal as mathematics."""
    gold_math, answer_math = _parse(gold), _parse(answer)
    # math-verify walks sets, intervals, matrices and equations, and calls this function on what
    # they hold.
    with patch("math_verify.grader.sympy_numeric_eq", _same_size):
        if any(map(_holds_a_false_equation, answer_math)):
            return False
        return bool(verify(gold_math, answer_math, timeout_seconds=None))


def _parse(text: str) -> list[Any]:
    # The box makes math-verify read the text as LaTeX; bare, a fifth of MATH's answers are misread.
    return parse(f"\\boxed{{{text}}}".replace("°", "^\\circ "), [_LATEX], parsing_timeout=None)


def _same_size(a: Any, b: Any, *precision: int) -> bool:
    """math-verify's comparison to six decimals, which finds all small numbers equal, and then a relative one."""
    if not sympy_numeric_eq(a, b, *precision):
        return False
    if not isinstance(a, Expr) or a.is_Matrix or get_pct_val(a, a) == get_pct_val(b, b):
        return True  # a matrix's cells have been through here, and 10% may stand for 10
    decimals = [Decimal(str(number)).normalize() for side in (a, b) for number in side.atoms(Float)]
    a, b = _exactly(a), _exactly(b)
    if len(decimals) != 1 or not (a - b).is_number:
        return (a - b).equals(0) is not False
    # One side is a decimal, and may be the other correctly rounded, or as a float prints it.
    last_place = Rational(10) ** int(decimals[0].as_tuple().exponent)
    return bool(abs(a - b) <= min(max(last_place / 2, abs(a) / 10**15), abs(a) / 1000))


def _exactly(side: Any) -> Any:
    fractions = {number: Rational(str(number)) for number in side.atoms(Float)}
    return side.xreplace(fractions).doit()


def _holds_a_false_equation(answer: Any) -> bool:
    """math-verify reads only an equation's last side, so 17=18 would pass for 18."""
    equations = answer.atoms(Eq) if isinstance(answer, Basic) else ()
    return any(
        all(map(_is_arithmetic, equation.args)) and not verify(*equation.args, timeout_seconds=None)
        for equation in equations
    )


def _is_arithmetic(side: Any) -> bool:
    # Neither e = 5 nor sin 30 = 1/2 is plain arithmetic.
    return bool(side.is_number and side.has(Number) and not side.has(Function))


def serve(cpu_limit_s: float) -> None:
    equivalent("1/2", "0.5")  # builds the LaTeX parser, which is not the first answer's cost
    print("ready", flush=True)
    for line in sys.stdin:
        # With no handler the signal ends the process, even inside a C call that would never let
        # Python's run.
        signal.setitimer(signal.ITIMER_PROF, cpu_limit_s)
        print(json.dumps(equivalent(*json.loads(line))), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
