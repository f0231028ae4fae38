"""The built-in rewards: the published one, for a boxed answer, and `brief`, for an answer in words."""

import atexit
import contextlib
import copy
import json
import logging
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .answers import doubtful_answers, same_as_written, tidy, without_units

__all__ = ["BoxedReward", "doubtful_answers", "grader_failures", "is_correct", "last_boxed", "score"]

CPU_LIMIT_S = 3.0
_SPARE_WORDS, _LONG_WINDED = 5, 0.25
_THINKING = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)

logger = logging.getLogger(__name__)


def last_boxed(text: str) -> str | None:
    r"""What the last `\boxed{...}` outside the model's thinking holds. None if there is none, or it never closes."""
    # A closing tag that is left over had its opening tag in the prompt.
    text = _THINKING.sub("", text).rpartition("</think>")[2]
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    rest, depth = text[openings[-1].end() :], 1
    for mark in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is a character, not a group
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return rest[: mark.start()].strip()
    return None


class _Grader:
    """math-verify in a child process that dies when one answer takes too long.

    TRL scores on a thread, where math-verify's own signal timeouts cannot work, inside a daemon process, which may not
    use `multiprocessing`. A plain subprocess has neither problem.
    """

    def __init__(self) -> None:
        self.failures = 0
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def equivalent(self, answer: str, gold: str) -> bool:
        with self._lock:
            if self._child and self._child.poll() is not None:
                self._count_failure("between two answers")
            try:
                verdict = self._ask(answer, gold)
            except BaseException:  # after an interrupt, the next answer would get this one's verdict
                self.close()
                raise
            if not verdict:
                self._count_failure(f"while comparing {answer[:80]!r} with {gold[:80]!r}, which scores 0")
            return verdict == "true"

    def _ask(self, answer: str, gold: str) -> str:
        """The child's verdict, or nothing if it died."""
        if self._child is None:
            self._start()
        assert self._child and self._child.stdin and self._child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([answer, gold]), file=self._child.stdin, flush=True)
        return self._child.stdout.readline().strip()

    def _count_failure(self, when: str) -> None:
        assert self._child
        status = self._child.wait()
        self.close()
        self.failures += 1
        if str(self.failures).rstrip("0") == "1":  # the 1st, the 10th, the 100th...
            timed_out = status == -signal.SIGPROF
            cause = f"ran past {CPU_LIMIT_S:g} s of CPU time" if timed_out else f"died with status {status}"
            logger.warning("The grader %s %s. Failures so far: %d.", cause, when, self.failures)

    def _start(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("grader.py")), str(CPU_LIMIT_S)]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        assert self._child.stdout
        if not self._child.stdout.readline():
            raise RuntimeError(f"The grader did not start. Run `{' '.join(command)}` to see why.")

    def close(self) -> None:
        if self._child:
            self._child.kill()
            with contextlib.suppress(BrokenPipeError):
                self._child.communicate()
            self._child = None


_grader = _Grader()
atexit.register(_grader.close)


def grader_failures() -> int:
    """How often math-verify's process has died or run out of time, for calls from this process."""
    return _grader.failures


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
    return _grader.equivalent(*values) if verdict is None else verdict


def score(
    reward: Callable[..., Any], problem: Mapping[str, Any], texts: Sequence[Any], ids: Sequence[Sequence[int]]
) -> Any:
    """Call a reward function on one problem's completions, as TRL does. Each is a text, or a list of messages."""
    columns = {name: [copy.deepcopy(value) for _ in texts] for name, value in problem.items()}  # it may change them
    completions = [[{"role": "assistant", "content": text}] if isinstance(text, str) else text for text in texts]
    return reward(prompts=columns.pop("prompt"), completions=completions, completion_ids=list(ids), **columns)


def _last_word(messages: Sequence[Mapping[str, Any]]) -> str:
    """A conversation that broke off at a tool call has none."""
    last = messages[-1]
    return "" if last.get("role") == "tool" or last.get("tool_calls") else last["content"]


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
            float(self.finished(ids) and is_correct(_last_word(messages), gold))
            for messages, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

    def finished(self, ids: Sequence[int]) -> bool:
        """Whether the model ended the completion, and not the length limit."""
        stop_tokens = self.eos_token_id if isinstance(self.eos_token_id, Collection) else [self.eos_token_id]
        return len(ids) < self.max_tokens or ids[-1] in stop_tokens


def brief(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """1 for a reply that holds the answer and at most five other words, 0.25 for a longer one, and 0 without it."""
    rewards = []
    for messages, golds in zip(completions, answer, strict=True):
        accepted = golds if isinstance(golds, list) else [golds]
        rewards.append(max(_brevity(_words(_last_word(messages)), _words(gold)) for gold in accepted))
    return rewards


def _brevity(said: list[str], wanted: list[str]) -> float:
    if f" {' '.join(wanted)} " not in f" {' '.join(said)} ":
        return 0.0
    return 1.0 if len(said) <= len(wanted) + _SPARE_WORDS else _LONG_WINDED


def _words(text: str) -> list[str]:
    """A number is one word, with its sign and its decimals."""
    return re.findall(r"(?<!\w)-?\d+(?:[.,]\d+)*|\w+", text.casefold()) or text.split()
