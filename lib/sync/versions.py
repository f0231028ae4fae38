"""Adapter versions, each replica's copy of one, and how many a replica must hold."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Literal

from .policy import Probe
from .replica import Replica

VLLM_RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def slots_needed(max_staleness: int) -> int:
    """Rollouts may name `max_staleness` + 1 versions, and the next one loads before the oldest goes."""
    return max_staleness + 2


def lora_rank_limit(rank: int) -> int:
    """The smallest `--max-lora-rank` that vLLM accepts and that holds this rank."""
    if rank > VLLM_RANK_LIMITS[-1]:
        raise ValueError(f"vLLM serves ranks up to {VLLM_RANK_LIMITS[-1]}, not {rank}")
    return next(limit for limit in VLLM_RANK_LIMITS if limit >= rank)


@dataclass(eq=False)
class Copy:
    """A version on one replica: loading, then checking, then serving or barred. Refused if it can never load."""

    state: Literal["loading", "checking", "serving", "barred", "refused"] = "loading"
    tries: int = 0
    error: str = "no answer yet"
    probe: Probe | None = None
    task: asyncio.Task[None] | None = None

    @property
    def loaded(self) -> bool:
        return self.state not in ("loading", "refused")

    def stop(self) -> None:
        if self.task:
            self.task.cancel()


@dataclass(eq=False)
class Version:
    """One load of a name. Loading the name again makes another Version, which no replica has yet."""

    name: str
    path: str
    serial: int
    started: float = field(default_factory=time.monotonic)
    copies: dict[Replica, Copy] = field(default_factory=dict)

    def servers(self) -> list[Replica]:
        """Where this version's rollouts may go."""
        return [replica for replica, copy in self.copies.items() if copy.state == "serving" and replica.up]
