"""The built-in reward `boxed`, and its parts for a reward of your own: `is_correct` and `last_boxed`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from . import algebra
from .answers import same_as_written, tidy, without_units
from .brief import brief as brief
from .replies import final_text, without_thoughts


def last_boxed(text: str) -> str | None:
    r"""What the last `\boxed{...}` outside the model's thinking holds.

    None if there is none, or it never closes.
    """
    text = without_thoughts(text)
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    rest, depth = text[openings[-1].end() :], 1
    for mark in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is a character, not a group
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return rest[: mark.start()].strip()
    return None


def is_correct(completion: str, gold: str | Sequence[str]) -> bool:
    """Whether the completion's last boxed answer equals `gold`, or any of several. Safe on any thread.

    docs/grader.md has the rules.
    """
    if not isinstance(gold, str):
        return any(is_correct(completion, accepted) for accepted in gold)
    answer = last_boxed(completion)
    if not answer:
        return False
    if answer == gold.strip():
        return True
    values = without_units(tidy(answer), tidy(gold))
    if values is None:
        return False
    verdict = same_as_written(*values)
    return algebra.grader.equivalent(*values) if verdict is None else verdict


@dataclass(frozen=True)
class BoxedReward:
    """1 if the last boxed answer is the data set's `answer` and the completion ended by itself, else 0.

    `eos_token_id` is the model's stop token, or a collection of them.
    """

    max_tokens: int
    eos_token_id: int | Collection[int] | None = None

    def __call__(
        self,
        completions: Sequence[Sequence[dict[str, str]]],
        completion_ids: Sequence[Sequence[int]],
        answer: Sequence[str | Sequence[str]],
        **_: Any,
    ) -> list[float]:
        return [
            float(self.finished(ids) and is_correct(final_text(messages), gold))
            for messages, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

    def finished(self, ids: Sequence[int]) -> bool:
        """Whether the model ended the completion, and not the length limit."""
        stop_tokens = self.eos_token_id if isinstance(self.eos_token_id, Collection) else [self.eos_token_id]
        return len(ids) < self.max_tokens or ids[-1] in stop_tokens
