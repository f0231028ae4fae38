"""TRL's rollout loop, made to keep pace, to outlive its tools, and to say where each sample came from."""

import asyncio
import inspect
import logging
import math
import os
import textwrap
import time
import uuid
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from trl.experimental.async_grpo import async_rollout_worker as trl

from .. import runfolder
from ..errors import RewardError
from ..recipe import Recipe
from ..task.chat import BROKEN_OFF, Chat, Conversation, Turn
from ..task.replies import as_text
from ..task.reward import grader_failures
from ..task.tools import Toolbox
from ..task.user_reward import WeightedRewards, as_numbers
from ..trl_fields import SAMPLING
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


class _Pool(list[Any]):
    """TRL's idle environments. One whose tool never returned may still be changing, and is not taken back."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.spoiled: list[Any] = []

    def append(self, environment: Any) -> None:
        if not any(environment is other for other in self.spoiled):
            super().append(environment)


class Loop(trl._AsyncRolloutLoop):
    """Runs in the worker's process, which is the only one of the trainer's to run the user's code."""

    def __init__(self, *, out: Path, chat: Chat, scoring_since: Any, pace: Any, **settings: Any) -> None:
        recipe = Recipe(**runfolder.read_run(out)["recipe"])
        self._toolbox = toolbox = Toolbox(recipe, out)
        super().__init__(**settings | {"tools": toolbox.tools, "environment_factory": toolbox.environment})
        self._pool = _Pool(self._environment_pool[None] if toolbox.environment else [])
        self._environment_pool: dict[None, _Pool] = {None: self._pool}
        self._chat, self._sampling, self._scoring_since = chat, recipe.sampling, scoring_since
        self._gate = Gate(pace, recipe.group_size, lambda: self.model_version) if recipe.lookahead else None
        self._first_group = settings["dataset_start_index"]
        self._grader_failures = self._generating = 0
        self._broken_off: Counter[str] = Counter()

    async def _run_loops(self, stop_event: asyncio.Event) -> None:
        try:
            await super()._run_loops(stop_event)
        except RewardError as error:
            log.error("%s", error)
        except (Exception, SystemExit) as error:  # such as an environment's, in `reset`
            logging.exception("The rollout worker's traceback:")
            log.error("The rollout worker failed:\n%s", self._toolbox.code.explain(error))
        os._exit(EXPLAINED)  # a reward's threads must not keep it alive

    async def _generate_one(
        self, prompt: list[Any], tool_dict: dict[str, Callable[..., Any]], tools: Any, group_id: int = 0
    ) -> Any:
        """TRL's own would go on after a tool's failure, wait for ever on a tool, and die at the context's end."""
        if self._gate:
            await self._gate.admit(group_id)
        started = time.monotonic()
        self._generating += 1
        talk = Conversation(self._chat, prompt, list(tool_dict.values()))
        while talk.next_prompt:
            request = partial(self._complete, talk.next_prompt)
            talk.add(await self._retry(request, label="POST /v1/completions", max_attempts=40))
            await talk.call_tools()
        self._generating -= 1

        turns = [trl.TurnRecord(turn.prompt_ids, turn.ids, turn.logprobs) for turn in talk.turns]
        sequences, tally = trl._chain_to_sequences(turns, uuid.uuid4().hex, self._fork_threshold_tokens)
        self._count(talk, len(sequences), tally, time.monotonic() - started)
        if talk.ending == "tool_timeout":
            self._pool.spoiled += [tool.__self__ for tool in tool_dict.values() if inspect.ismethod(tool)]
        samples = _Samples(sequences)
        samples.talk = talk
        return talk.completion, talk.ids, samples, talk.calls, talk.failed_calls, None

    async def _complete(self, prompt_ids: list[int]) -> Turn:
        body = {"model": self._request_model, "prompt": prompt_ids, "return_token_ids": True, "logprobs": 0}
        body |= {"max_tokens": self.max_tokens, "temperature": self.temperature}
        body |= {key: value for key, value in (SAMPLING | self._sampling).items() if value is not None}
        url, limit = f"{self.vllm_server_url}/v1/completions", aiohttp.ClientTimeout(total=self.request_timeout)
        async with self.session.post(url, json=body, timeout=limit) as response:
            response.raise_for_status()
            (choice,) = (await response.json())["choices"]
        replica = response.headers.get("X-Lorasync-Replica")
        version = int(response.headers.get("X-Lorasync-Served-Model", body["model"]).rpartition("-v")[2])
        ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        return Turn(prompt_ids, ids, logprobs, None if replica is None else int(replica), version)

    def _count(self, talk: Conversation, samples: int, tally: dict[str, float], seconds: float) -> None:
        ids, ending = talk.ids, talk.ending
        if ids and ids[-1] in self._chat.stops:  # TRL counts any other stop token as cut off
            ids[-1] = self.tokenizer.eos_token_id
        if ending in BROKEN_OFF:
            self._counters[f"rollout/ended_by_{ending}_total"] += 1
            self._broken_off[ending] += 1
            if str(self._broken_off[ending]).rstrip("0") == "1":  # the 1st, the 10th, the 100th...
                last_words = textwrap.shorten(as_text(talk.completion[-1:]), 200)
                message = "A rollout ended because %s (%d so far). Its last message: %s"
                log.warning(message, BROKEN_OFF[ending], self._broken_off[ending], last_words)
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
        with self._toolbox.blaming():
            as_numbers([reward for _, reward in group.env_rewards], len(group.env_rewards))
        self._scoring_since.value = time.time()
        samples = await super()._score_group(group)
        self._scoring_since.value = 0.0
        self._inflight = self._generating  # without those that wait for their turn
        if self._gate:
            self._gate.scored(len(samples))
        if failures := grader_failures() - self._grader_failures:
            self._counters["reward/grader_failures_total"] += failures
            self._grader_failures += failures

        rows: list[dict[str, Any]] = []
        unlabelled = iter(samples)
        for number, sequences in enumerate(group.completions_sequences):
            own = [next(unlabelled) for _ in sequences]
            for sample in own:
                sample.metrics = self._figures(sample.metrics, sequences.talk, number)
                sample.metrics.group_rows = rows if sample is samples[0] else []
            if own:
                rows.append(self._row(group, own[0], sequences.talk))
        return samples

    def _figures(self, metrics: dict[str, float], talk: Conversation, number: int) -> Figures:
        figures = Figures(metrics)
        figures.origin = Origin(talk.replica, min(turn.version for turn in talk.turns), talk.ending)
        (reward,) = self.reward_funcs
        if isinstance(reward, WeightedRewards):
            del figures[f"rewards/{reward.__name__}"]
            for name, values in reward.parts.items():
                value = values[number]
                figures[f"rewards/{name}"] = math.nan if value is None else value
        if self.tools:  # TRL leaves these out of a group with no call, which would hide the model that never calls
            figures["tools/call_frequency"] = talk.calls
            figures["tools/failure_frequency"] = talk.failed_calls / max(1, talk.calls)
        return figures

    def _row(self, group: Any, sample: Any, talk: Conversation) -> dict[str, Any]:
        scores = {key: None if value != value else value for key, value in sample.metrics.items()}  # JSON has no NaN
        answers = group.reward_kwargs.get("answer")
        turns = [{"replica": turn.replica, "version": turn.version, "tokens": len(turn.ids)} for turn in talk.turns]
        return {
            "group": self._first_group + group.group_id,
            "prompt": as_text(talk.prompt),
            **({"answer": answers[0]} if answers else {}),
            "completion": as_text(talk.completion),
            "reward": scores["reward"],
            "rewards": {key.removeprefix("rewards/"): scores[key] for key in scores if key.startswith("rewards/")},
            "advantage": round(sample.advantage, 4),
            "tokens": len(talk.ids),
            **sample.metrics.origin._asdict(),
            **({"turns": turns} if self.tools else {}),
        }


def generate(settings: dict[str, Any], shared: dict[str, Any]) -> None:
    """The worker's process, from `WorkerProcess.begin` to its end."""
    trl._child_main(Loop, settings, **shared)
