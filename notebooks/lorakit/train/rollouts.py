"""TRL's rollout loop, made to keep pace, to play and grade as evaluation does, and to say who made each sample."""

import asyncio
import itertools
import logging
import math
import os
import textwrap
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trl.experimental.async_grpo import async_rollout_worker as trl

from .. import runfolder
from ..errors import RunError
from ..task.calls import _give_process_to_users_code
from ..task.chat import BROKEN_OFF, Chat, Conversation, Turn
from ..task.remote import _complete
from ..task.replies import as_text
from ..task.reward import grader_failures
from ..task.scores import Try, _grade_in_time
from ..task.tools import Toolbox
from .pacing import Gate

log = logging.getLogger(__name__)

EXPLAINED = 3  # the exit code of a worker that has logged why it ends


class Origin(NamedTuple):
    """Who generated a rollout. `replica` is None if several did, or if the server is not this kit's proxy."""

    replica: int | None
    version: int  # the oldest, if a sync came between two turns
    finish_reason: str


class Figures(dict[str, float]):
    """A sample's metrics: the one field of a sample that TRL hands to its collator as it is.

    A group's first sample also carries the whole group's rows for rollouts.jsonl.
    """

    origin: Origin
    group_rows: list[dict[str, Any]]


class _Samples(list[Any]):
    """A conversation's samples. TRL keeps the list as it is until the group is scored."""

    talk: Conversation


class Loop(trl._AsyncRolloutLoop):
    """Runs in the worker's process, which is the only one of the trainer's to run the user's code.

    TRL keeps the slots, the queues and the advantages. It never sees the tools or the environment, which it would
    run on its own event loop, or the problems, whose columns Arrow would change.
    """

    def __init__(self, *, out: Path, chat: Chat, pace: Any, scoring_since: Any = None, **settings: Any) -> None:
        super().__init__(**settings)
        self._recipe = recipe = runfolder.RunFolder(out).recipe
        self._problems = runfolder.read_rows(out / runfolder.PROBLEMS)
        self._first_group = settings["dataset_start_index"]
        self._chat, self._toolbox = chat, Toolbox(recipe)
        (self._reward,) = settings["reward_funcs"]
        self._gate = Gate(pace, recipe.group_size, lambda: self.model_version) if recipe.lookahead else None
        self._grader_failures = self._generating = 0
        self._broken_off: Counter[str] = Counter()

    async def _run_loops(self, stop_event: asyncio.Event) -> None:
        try:
            await super()._run_loops(stop_event)
        except RunError as error:
            log.error("%s", error)
        except Exception as error:
            logging.exception("The rollout worker's traceback:")
            log.error("The rollout worker failed: %r", error)
        os._exit(EXPLAINED)  # a reward's threads must not keep it alive

    def _problem(self, group_id: int) -> dict[str, Any]:
        return self._problems[(self._first_group + group_id) % len(self._problems)]

    def _repeat_iterator(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for group_id in itertools.count():
            yield from [(group_id, {"prompt": self._problem(group_id)["prompt"]})] * self.num_generations

    async def _generate_one(self, prompt: Any, tool_dict: Any, tools: Any, group_id: int = 0) -> Any:
        if self._gate:
            await self._gate.admit(group_id)
        started = time.monotonic()
        self._generating += 1
        talk = await self._toolbox._play(self._chat, self._problem(group_id), self._take_turn)
        self._generating -= 1

        turns = [trl.TurnRecord(turn.prompt_ids, turn.ids, turn.logprobs) for turn in talk.turns]
        sequences, tally = trl._chain_to_sequences(turns, uuid.uuid4().hex, self._fork_threshold_tokens)
        self._count(talk, len(sequences), tally, time.monotonic() - started)
        samples = _Samples(sequences)
        samples.talk = talk
        return talk.completion, talk.ids, samples, talk.calls, talk.failed_calls, None

    async def _take_turn(self, prompt: list[int]) -> Turn:
        def one_try() -> Any:
            return _complete(self.session, self.vllm_server_url, self._recipe, self._request_model, prompt)

        return await self._retry(one_try, label="A rollout", max_attempts=40)

    def _count(self, talk: Conversation, samples: int, tally: dict[str, float], seconds: float) -> None:
        ids, ending = talk.ids, talk.ending
        if ids and ids[-1] in self._chat.stops:  # TRL counts any other stop token as cut off
            ids[-1] = self.tokenizer.eos_token_id
        if ending in BROKEN_OFF:
            self._counters[f"rollout/ended_by_{ending}_total"] += 1
            self._broken_off[ending] += 1
            if str(self._broken_off[ending]).rstrip("0") == "1":  # the 1st, the 10th, the 100th...
                last = talk.completion[-1]
                speaker, words = last.get("name", "the model"), textwrap.shorten(as_text([last]), 200)
                message = "A rollout ended because %s (%d so far). Its last message, from %r: %r"
                log.warning(message, BROKEN_OFF[ending], self._broken_off[ending], speaker, words)
        self.tools = list(talk.tools)  # TRL asks only whether there are any
        self._push_rollout_metrics(
            turns=len(talk.turns),
            sequences=samples,
            completion_ids=ids,
            tally=tally,
            loop_exhausted=ending == "too_many_calls",
            duration_s=seconds,
        )

    async def _score_group(self, group: Any) -> list[Any]:
        talks = [sequences.talk for sequences in group.completions_sequences]
        if self._gate:  # TRL noted the version before the group waited for its turn
            group.model_version = min((turn.version for talk in talks for turn in talk.turns), default=0)
        tries = await _grade_in_time(self._reward, self._problem(group.group_id), talks, self._recipe.solved_by)
        self.reward_funcs = [lambda **_: [one.reward for one in tries]]
        samples = await super()._score_group(group)
        self._inflight = self._generating  # without those that wait for their turn
        if self._gate:
            self._gate.scored(len(samples))
        if failures := grader_failures() - self._grader_failures:
            self._counters["reward/grader_failures_total"] += failures
            self._grader_failures += failures

        rows: list[dict[str, Any]] = []
        unlabelled = iter(samples)
        for sequences, talk, one in zip(group.completions_sequences, talks, tries, strict=True):
            for number, sample in enumerate(itertools.islice(unlabelled, len(sequences))):
                # A rollout that forks into several samples must still count once in the curves.
                sample.metrics = Figures() if number else self._figures(sample.metrics["reward_std"], talk, one)
                sample.metrics.origin = Origin(talk.replica, min(turn.version for turn in talk.turns), talk.ending)
                sample.metrics.group_rows = rows if sample is samples[0] else []
                rows += [] if number else [self._row(group.group_id, sample, talk, one)]
        return samples

    def _each_reward(self, one: Try) -> dict[str, float | None]:
        return one.rewards or {self._reward.__name__: one.reward}

    def _figures(self, reward_std: float, talk: Conversation, one: Try) -> Figures:
        values = {f"rewards/{name}": value for name, value in self._each_reward(one).items()}
        values |= {"reward": one.reward, "reward_std": reward_std}
        if talk.tools:  # TRL leaves these out of a group with no call, which would hide the model that never calls
            values["tools/call_frequency"] = talk.calls
            values["tools/failure_frequency"] = talk.failed_calls / max(1, talk.calls)
        return Figures({name: math.nan if value is None else value for name, value in values.items()})

    def _row(self, group_id: int, sample: Any, talk: Conversation, one: Try) -> dict[str, Any]:
        problem = self._problem(group_id)
        turns = [{"replica": turn.replica, "version": turn.version, "tokens": len(turn.ids)} for turn in talk.turns]
        return {
            "group": self._first_group + group_id,
            "prompt": as_text(talk.prompt),
            **({"answer": problem["answer"]} if "answer" in problem else {}),
            "completion": one.completion,
            "reward": one.reward,
            "rewards": self._each_reward(one),
            "advantage": round(sample.advantage, 4),
            "tokens": one.tokens,
            **sample.metrics.origin._asdict(),
            **({"turns": turns} if talk.tools else {}),
        }


def generate(settings: dict[str, Any], shared: dict[str, Any]) -> None:
    """The worker's process, from `WorkerProcess.begin` to its end."""
    _give_process_to_users_code()
    trl._child_main(Loop, settings, **shared)
