"""Compares answers with math-verify, one JSON line at a time. `reward.py` runs this file as a child process."""

import json
import signal
import sys

from math_verify import parse, verify


def equivalent(answer: str, gold: str) -> bool:
    # Boxing the gold answer too makes math-verify read it as LaTeX; bare, a fifth of MATH's answers are misread.
    gold_math, answer_math = (parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (gold, answer))
    return bool(verify(gold_math, answer_math, timeout_seconds=None))


def serve(cpu_limit_s: float) -> None:
    equivalent("1/2", "0.5")  # builds the LaTeX parser, which is not the first answer's cost
    print("ready", flush=True)
    for line in sys.stdin:
        # With no handler the signal ends the process, even inside a C call that would never let Python's run.
        signal.setitimer(signal.ITIMER_PROF, cpu_limit_s)
        print(json.dumps(equivalent(*json.loads(line))), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
