"""What runs in the rollout worker's process: TRL's loop, which here keeps pace and plays and grades with a `Task`."""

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
from typing import Any

from trl.experimental.async_grpo import async_rollout_worker as trl

from .. import runfolder
from ..errors import RunError
from ..recipe import Recipe
from ..task.chat import BROKEN_OFF, Chat, Conversation, Turn
from ..task.remote import complete
from ..task.replies import as_text
from ..task.scores import Try
from ..task.task import Task
from .compat import plain_responses
from .pacing import Gate
from .samples import Label, Origin, Row
from .worker import EXPLAINED, Pace

log = logging.getLogger(__name__)


class _Sequences(list[Any]):
    """The rows of tokens that one conversation makes. TRL keeps the list as it is until the group is scored."""

    talk: Conversation


class Loop(trl._AsyncRolloutLoop):
    """TRL keeps the slots, the queues and the advantages. `settings` are its own.

    It never sees the tools or the environment, which it would run on its own event loop, or the problems, whose
    columns Arrow would change. Its groups count from 0, and the run's from `first_group`.
    """

    def __init__(
        self, *, recipe: Recipe, out: Path, chat: Chat, pace: Pace, first_group: int = 0, **settings: Any
    ) -> None:
        super().__init__(
            model_name=recipe.model,
            dataset=[],
            reward_funcs=[self._rewards_of_the_group],
            processing_class=chat.tokenizer if chat.parse else plain_responses(chat.tokenizer, chat.stops),
            **settings,
        )
        self.task = Task(recipe, chat)
        self._recipe, self._first_group = recipe, first_group
        self._problems = runfolder.read_rows(out / runfolder.PROBLEMS)
        self._gate = Gate(pace, recipe.group_size, lambda: self.model_version) if recipe.lookahead else None
        self._tries: list[Try] = []  # of the group that is being scored
        self._generating = 0
        self._grader_failures = 0
        self._broken_off: Counter[str] = Counter()

    async def _run_loops(self, stop_event: asyncio.Event) -> None:
        try:
            await super()._run_loops(stop_event)
        except RunError as error:
            log.error("%s", error)
        except Exception as error:
            logging.exception("The rollout worker's traceback:")
            log.error("The rollout worker failed: %r", error)
        os._exit(EXPLAINED)  # no thread may keep it alive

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
        talk = await self.task.play(self._problem(group_id), self._take_turn)
        self._generating -= 1
        if talk.ending in BROKEN_OFF:
            self._tell_why_it_broke_off(talk)

        turns = [trl.TurnRecord(turn.prompt_ids, turn.ids, turn.logprobs) for turn in talk.turns]
        rows_of_tokens, tally = trl._chain_to_sequences(turns, uuid.uuid4().hex, self._fork_threshold_tokens)
        sequences = _Sequences(rows_of_tokens)
        sequences.talk = talk
        self.tools = list(talk.tools)  # TRL asks only whether there are any
        self._push_rollout_metrics(
            turns=len(turns),
            sequences=len(sequences),
            completion_ids=talk.ids,
            tally=tally,
            loop_exhausted=talk.ending == "too_many_calls",
            duration_s=time.monotonic() - started,
        )
        return talk.completion, talk.ids, sequences, talk.calls, talk.failed_calls, None

    async def _take_turn(self, prompt: list[int]) -> Turn:
        def one_try() -> Any:
            server, stops = self.vllm_server_url, self.task.chat.stops
            return complete(self.session, server, self._recipe, self._request_model, prompt, stops)

        return await self._retry(one_try, label="A rollout", max_attempts=40)

    def _tell_why_it_broke_off(self, talk: Conversation) -> None:
        self._broken_off[talk.ending] += 1
        count = self._broken_off[talk.ending]
        if str(count).rstrip("0") == "1":  # the 1st, the 10th, the 100th...
            last = talk.completion[-1]
            speaker, words = last.get("name", "the model"), textwrap.shorten(as_text([last]), 200)
            message = "A rollout ended because %s (%d so far). Its last message, from %r: %r"
            log.warning(message, BROKEN_OFF[talk.ending], count, speaker, words)

    def _push_metrics(self, values: dict[str, Any]) -> None:
        """Without `completions/`: the trainer takes those from the rollouts that a step trains on."""
        for name in [name for name in self._rates if name.startswith("completions/")]:
            del self._rates[name]
        super()._push_metrics({name: value for name, value in values.items() if not name.startswith("completions/")})

    async def _rewards_of_the_group(self, **_: Any) -> list[float | None]:
        return [one.reward for one in self._tries]

    async def _score_group(self, group: Any) -> list[Any]:
        talks = [sequences.talk for sequences in group.completions_sequences]
        if self._gate:  # TRL noted the version before the group waited for its turn
            group.model_version = min((turn.version for talk in talks for turn in talk.turns), default=0)
        self._tries = await self.task.grade(self._problem(group.group_id), talks)
        samples = await super()._score_group(group)
        distinct_rewards = {one.reward for one in self._tries} - {None}
        if len(distinct_rewards) == 1:  # equal rewards can differ from their mean by rounding
            for sample in samples:
                sample.advantage = sample.metrics["reward_std"] = 0.0
        self._label(group, samples)

        self._inflight = self._generating  # without those that wait for their turn
        if self._gate:
            self._gate.scored(len(samples))
        if new_failures := self.task.grader_failures - self._grader_failures:
            self._counters["reward/grader_failures_total"] += new_failures
            self._grader_failures += new_failures
        return samples

    def _label(self, group: Any, samples: list[Any]) -> None:
        unlabelled = iter(samples)
        for sequences, one in zip(group.completions_sequences, self._tries, strict=True):
            talk = sequences.talk
            for number, sample in enumerate(itertools.islice(unlabelled, len(sequences))):
                origin = Origin(talk.replica, min(turn.version for turn in talk.turns))
                row = self._row(sample, talk, one, origin) if number == 0 else None
                sample.metrics = Label(origin, row)

    def _row(self, sample: Any, talk: Conversation, one: Try, origin: Origin) -> Row:
        """A line of rollouts.jsonl, but for its step."""
        problem, reward_std = self._problem(sample.group_id), sample.metrics["reward_std"]
        row: Row = {"group": self._first_group + sample.group_id, "prompt": as_text(talk.prompt)}
        if "answer" in problem:
            row["answer"] = problem["answer"]
        row |= {
            "completion": one.completion,
            "reward": one.reward,
            "rewards": self.task.rewards.terms(one),
            "right": one.solved,
            "reward_std": None if math.isnan(reward_std) else reward_std,
            "advantage": round(sample.advantage, 4),
            "tokens": one.tokens,
            "finish_reason": talk.ending,
            **origin._asdict(),
        }
        if talk.tools:
            row["turns"] = [
                {"replica": turn.replica, "version": turn.version, "tokens": len(turn.ids)} for turn in talk.turns
            ]
            row |= {"calls": talk.calls, "failed_calls": talk.failed_calls}
        return row


def generate(settings: dict[str, Any], shared: dict[str, Any]) -> None:
    """The worker's process, from `Worker.start` to its end."""
    trl._child_main(Loop, settings, **shared)
