"""The published reward: 1 if the last boxed answer is right and the completion ended by itself, else 0."""

import atexit
import contextlib
import json
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CPU_LIMIT_S = 3.0
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


def last_boxed(text: str) -> str | None:
    r"""What the last `\boxed{...}` holds, or None if there is none or it never closes."""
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
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def equivalent(self, answer: str, gold: str) -> bool:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._start()
            assert self._child and self._child.stdin and self._child.stdout
            print(json.dumps([answer, gold]), file=self._child.stdin, flush=True)
            verdict = self._child.stdout.readline()
            if not verdict:
                self.close()
            return verdict.strip() == "true"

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


def is_correct(completion: str, gold: str) -> bool:
    """Whether the completion's last boxed answer equals `gold`, as text or as mathematics. Safe on any thread."""
    answer, gold = last_boxed(completion), gold.strip()
    if not answer:
        return False
    if answer == gold:
        return True
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(gold):
        return False
    return _grader.equivalent(answer, gold)


def score(
    reward: Callable[..., Any], problem: Mapping[str, Any], texts: Sequence[str], ids: Sequence[Sequence[int]]
) -> Any:
    """Call a reward function on one problem's completions, as TRL does."""
    columns = {name: [value] * len(texts) for name, value in problem.items()}
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    return reward(prompts=columns.pop("prompt"), completions=completions, completion_ids=list(ids), **columns)


@dataclass(frozen=True)
class BoxedReward:
    """The reward function for TRL. It reads the data set's `answer` column."""

    max_tokens: int
    eos_token_id: int | None = None

    def __call__(
        self,
        completions: Sequence[Sequence[dict[str, str]]],
        completion_ids: Sequence[Sequence[int]],
        answer: Sequence[str],
        **_: Any,
    ) -> list[float]:
        return [
            float(self.finished(ids) and is_correct(messages[-1]["content"], gold))
            for messages, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

    def finished(self, ids: Sequence[int]) -> bool:
        return len(ids) < self.max_tokens or ids[-1] == self.eos_token_id
