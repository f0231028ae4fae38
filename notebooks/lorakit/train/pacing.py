"""`lookahead`: a rollout starts only when it will be trained on within that many steps.

The trainer shares a `limit`: how many samples may have been made in all. Before each wait for a sample it puts
that above the number it has taken, so some group is always allowed to start, whatever was dropped, forked or packed.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from ..recipe import Recipe

POLL_S = 0.005
GRACE_S = 0.2  # for a version that is on its way, which makes the next rollouts a whole sync younger
_GRACE_SHARE = 0.25  # or this much of the time since the last version, if that is more


class Allowance(TrainerCallback):
    """The trainer's side, on the first rank. It stands in for the queue that TRL takes its samples from."""

    def __init__(self, trainer: Any, recipe: Recipe, pace: Any) -> None:
        self._trainer, self._pace = trainer, pace
        self._queue = trainer.rollout_queue
        self._metrics = trainer._metrics["train"]
        self._lookahead = recipe.lookahead
        self._packed = recipe.token_budget > 0
        # Packed rows hold at least this many. From the second step on, the last step's count is used.
        a_row = recipe.token_budget // recipe.context if self._packed else recipe.micro_batch
        self._a_step = a_row * recipe.accumulation * recipe.ranks
        self._taken = self._taken_before = 0
        trainer.rollout_queue = self
        trainer.add_callback(self)

    def get(self, timeout: float) -> Any:
        self._pace.newest_version = self._trainer.model_version
        self._allow(still_wanted=max(0, self._a_step - self._kept()))
        sample = self._queue.get(timeout=timeout)
        self._taken += 1
        return sample

    def qsize(self) -> int:
        return self._queue.qsize()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._packed:
            self._a_step = max(1, self._kept())
        self._taken_before = self._taken

    def _allow(self, still_wanted: int) -> None:
        self._pace.limit = self._taken + still_wanted + self._lookahead * self._a_step

    def _kept(self) -> int:
        """Of the samples taken since the last step. TRL forgets its counts when it logs one."""
        dropped = len(self._metrics.get("sample/dropped_stale_total", ()))
        return self._taken - self._taken_before - dropped


class Gate:
    """The rollout worker's side. Groups are numbered from 0, in the order in which they start."""

    def __init__(self, pace: Any, group_size: int, served_version: Callable[[], int]) -> None:
        self._pace, self._group_size, self._served_version = pace, group_size, served_version
        self._surplus = 0  # a conversation may make several samples, or none
        self._awaited_version, self._awaited_at = 0, math.inf
        self._first_in_line = asyncio.Lock()

    async def admit(self, group: int) -> None:
        async with self._first_in_line:
            while group * self._group_size + self._surplus >= self._pace.limit:
                await asyncio.sleep(POLL_S)
            if self._pace.newest_version > self._awaited_version:
                now = time.monotonic()
                deadline = now + max(GRACE_S, (now - self._awaited_at) * _GRACE_SHARE)
                self._awaited_version, self._awaited_at = self._pace.newest_version, now
                while self._served_version() < self._awaited_version and time.monotonic() < deadline:
                    await asyncio.sleep(POLL_S)

    def scored(self, samples: int) -> None:
        self._surplus += samples - self._group_size
