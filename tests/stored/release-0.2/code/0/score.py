from pathlib import Path

from judge import is_right

WORTH = float(Path(__file__).with_name("worth.txt").read_text())


def score(completions, answer, **_):
    return [WORTH * is_right(messages[-1]["content"], gold) for messages, gold in zip(completions, answer, strict=True)]
