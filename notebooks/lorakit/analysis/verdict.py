"""One answer of a report, as the text and the page both show it."""

from typing import Literal, NamedTuple

from ..errors import printable

Tone = Literal["good", "bad", "plain"]


class Verdict(NamedTuple):
    """A question's short answer, the sentences behind it, and what to do about it."""

    question: str
    answer: str
    reasons: list[str]
    tone: Tone = "plain"
    next: str = ""

    def __str__(self) -> str:
        lines = [f"{self.question}: {self.answer}"]
        lines += [f"  - {reason}" for reason in self.reasons]
        if self.next:
            lines.append(f"  Next: {self.next}")
        return "\n".join(map(one_line, lines))


def one_line(text: str) -> str:
    """So that a name can neither steer the terminal nor pass for a line of the report."""
    return printable(text).replace("\n", "\\n")
