"""TRL's rollout worker, made to say where each sample came from and why it has stopped."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import aiohttp
from trl.experimental.async_grpo import async_rollout_worker as trl

from ..errors import RewardError, ending
from ..task.replies import as_text
from ..task.reward import grader_failures
from ..task.user_reward import HUNG_S, SLOW_S
from .compat import RolloutWorker
from .worker_process import WorkerProcess

log = logging.getLogger(__name__)

EXPLAINED = 3  # the exit code of a worker that has logged why it ends


@dataclass
class Origin:
    """Who generated a rollout. `replica` is None with a server that is not this kit's proxy."""

    replica: int | None = None
    version: int = 0
    finish_reason: str | None = None


class Figures(dict[str, float]):
    """A sample's metrics: the one field of a sample that TRL hands to its collator as it is.

    A group's first sample also carries the whole group's rows for rollouts.jsonl.
    """

    origin: Origin
    group_rows: list[dict[str, Any]]


_origin: ContextVar[Origin] = ContextVar("origin")  # of the rollout that the current task generates


class Loop(trl._AsyncRolloutLoop):
    """Runs in the worker's process."""

    def __init__(self, *, stops: Collection[int], scoring_since: Any, **settings: Any) -> None:
        super().__init__(**settings)
        self._stops, self._scoring_since = stops, scoring_since
        self._first_group = settings["dataset_start_index"]
        self._grader_failures = 0

    async def _run_loops(self, stop_event: asyncio.Event) -> None:
        try:
            await super()._run_loops(stop_event)
        except RewardError as error:
            log.error("%s", error)
        except Exception as error:
            logging.exception("The rollout worker's traceback:")
            log.error("The rollout worker failed: %s: %s", type(error).__name__, error)
        os._exit(EXPLAINED)  # a reward's threads must not keep it alive

    async def _post(self, path: str, payload: dict[str, Any], timeout: float, max_retries: int = 3) -> dict[str, Any]:
        async def once() -> dict[str, Any]:
            limit = aiohttp.ClientTimeout(total=timeout)
            async with self.session.post(self.vllm_server_url + path, json=payload, timeout=limit) as response:
                response.raise_for_status()
                reply = await response.json()
            replica = response.headers.get("X-Lorasync-Replica")
            adapter = response.headers.get("X-Lorasync-Served-Model", payload["model"])
            origin = _origin.get()
            origin.replica = None if replica is None else int(replica)
            origin.version = int(adapter.rpartition("-v")[2])
            origin.finish_reason = reply["choices"][0]["finish_reason"]
            return reply

        return await self._retry(once, label=f"POST {path}", max_attempts=max_retries)

    async def _generate_one(self, *args: Any, **options: Any) -> Any:
        _origin.set(Origin())
        rollout = await super()._generate_one(*args, **options)
        _completion, _ids, sequences, *_ = rollout
        for sequence in sequences:
            sequence.origin = _origin.get()
        return rollout

    def _push_rollout_metrics(self, *, completion_ids: list[int], **figures: Any) -> None:
        if completion_ids and completion_ids[-1] in self._stops:  # TRL counts any other ending as cut off
            completion_ids = [*completion_ids[:-1], self.tokenizer.eos_token_id]
        super()._push_rollout_metrics(completion_ids=completion_ids, **figures)

    async def _score_group(self, group: Any) -> list[Any]:
        self._scoring_since.value = time.time()
        samples = await super()._score_group(group)
        self._scoring_since.value = 0.0
        if failures := grader_failures() - self._grader_failures:
            self._counters["reward/grader_failures_total"] += failures
            self._grader_failures += failures

        origins = [sequence.origin for sequences in group.completions_sequences for sequence in sequences]
        rows = [self._row(group, sample, origin) for sample, origin in zip(samples, origins, strict=True)]
        for sample, origin in zip(samples, origins, strict=True):
            sample.metrics = Figures(sample.metrics)
            sample.metrics.origin = origin
            sample.metrics.group_rows = rows if sample is samples[0] else []
        return samples

    def _row(self, group: Any, sample: Any, origin: Origin) -> dict[str, Any]:
        scores = {key: None if value != value else value for key, value in sample.metrics.items()}  # JSON has no NaN
        answers = group.reward_kwargs.get("answer")
        return {
            "group": self._first_group + group.group_id,
            "prompt": as_text(sample.prompt),
            **({"answer": answers[0]} if answers else {}),
            "completion": as_text(sample.completion),
            "reward": scores["reward"],
            "rewards": {name: scores[f"rewards/{name}"] for name in self.reward_func_names},
            "advantage": round(sample.advantage, 4),
            "tokens": sum(sample.completion_mask),
            **vars(origin),
        }


def generate(settings: dict[str, Any], shared: dict[str, Any]) -> None:
    """The worker's process, from `WorkerProcess.begin` to its end."""
    trl._child_main(Loop, settings, **shared)


class WatchedWorker(RolloutWorker):
    """The trainer's side of a `WorkerProcess`. It ends the trainer within a second if that dies or its reward hangs.

    The trainer's own thread cannot: it may be blocked for good, on a message that the worker left half written.
    """

    started: WorkerProcess
    stops: Collection[int]

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, stops=self.stops)
        started, self._stopping = self.started, threading.Event()
        self.rollout_buffer = started.shared["samples_queue"]
        self.metrics_queue = started.shared["metrics_queue"]
        for name in ("model_version_value", "heartbeat_value", "failed_event", "exception_info_queue"):
            setattr(self, f"_{name}", started.shared[name])

    def start(self) -> None:
        self._heartbeat_value.value = time.time()
        threading.Thread(target=self._watch, name="worker-watcher", daemon=True).start()
        self.started.begin(self._loop_kwargs)

    def stop(self) -> None:
        self._stopping.set()
        self.started.process.kill()

    def _watch(self) -> None:
        process, (reward,) = self.started.process, self._loop_kwargs["reward_funcs"]
        warned = False
        while not wait([process.sentinel], timeout=1) and process.is_alive():
            began = self.started.scoring_since.value
            seconds = time.time() - began if began else 0
            if seconds > HUNG_S:
                log.error(
                    "reward=%s has not returned for %.0f s. Give its slow calls a timeout.", reward.label, seconds
                )
                process.kill()
                os._exit(1)
            if seconds > SLOW_S and not warned:
                log.warning("reward=%s has taken over %.0f s on one group, and training waits.", reward.label, SLOW_S)
                warned = True
        if self._stopping.is_set():
            return
        process.join()
        if process.exitcode != EXPLAINED:
            log.error("The rollout worker, which runs reward=%s, %s.", reward.label, ending(process.exitcode or 0))
        os._exit(1)


def watched(started: WorkerProcess | None, stops: Collection[int]) -> type:
    """The class to put in TRL's place. TRL both calls it and tests instances against it, so a partial will not do."""
    return type("WatchedWorker", (WatchedWorker,), {"started": started, "stops": stops})
