"""Adapter versions, each replica's copy of one, and how many a replica must hold."""

import asyncio
import re
import secrets
import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from .replica import Replica

VLLM_RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
KEPT = 10_000
EVAL_PREFIX = "lorasync-eval-"  # adapters that are loaded beside the trainer's, to be scored
_NUMBERED = re.compile(r"(?P<stem>|.*?[\W_])(?:a(?P<attempt>\d+)-)?v(?P<number>\d+)")


def slots_needed(max_staleness: int) -> int:
    """Rollouts name `max_staleness` + 1 versions, and the next loads before the oldest goes."""
    return max_staleness + 2


def lora_rank_limit(rank: int) -> int:
    """The smallest `--max-lora-rank` that vLLM accepts and that holds this rank."""
    if rank > VLLM_RANK_LIMITS[-1]:
        raise ValueError(f"vLLM serves ranks up to {VLLM_RANK_LIMITS[-1]}, not {rank}")
    return next(limit for limit in VLLM_RANK_LIMITS if limit >= rank)


def is_eval(name: str) -> bool:
    return name.startswith(EVAL_PREFIX)


def supersedes(new: str, old: str) -> bool:
    """Is `new` later in the same policy? v2 follows v1, p-a2-v1 follows p-v9, user2 nothing."""
    ours, theirs = _NUMBERED.fullmatch(new), _NUMBERED.fullmatch(old)
    if not ours or not theirs or ours["stem"] != theirs["stem"] or is_eval(old):
        return False
    later, earlier = ((int(m["attempt"] or 1), int(m["number"])) for m in (ours, theirs))
    return later > earlier


class Latest(dict[Any, Any]):
    """A dict that forgets its oldest key beyond KEPT, so that memory stays level in a long run."""

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        if len(self) > KEPT:
            del self[next(iter(self))]


class CopyState(StrEnum):
    """How far a version has come on one replica, in order."""

    LOADING = "loading"  # tried again and again
    CHECKING = "checking"  # acknowledged, and waiting for the policy check
    SERVING = "serving"  # the only state that gets rollouts
    BARRED = "barred"  # it answers as the base model. A witness to that can come late
    REFUSED = "refused"  # it can never load


class Probe(NamedTuple):
    """An adapter's effect on one replica, as the policy check measured it."""

    gap: float  # mean absolute difference of the log-probabilities, in nats
    noise: float
    doubtful: bool = False  # it is close to one of the base model's answers, so it is no witness
    inert: bool = False  # it answers exactly as the base model did before the load


@dataclass(eq=False)
class Copy:
    """A version on one replica. Its state only moves forward; to start again, it is replaced."""

    state: CopyState = CopyState.LOADING
    started: float = field(default_factory=time.monotonic)
    tries: int = 0  # of the load
    error: str = "no answer yet"
    probe: Probe | None = None
    task: asyncio.Task[None] = field(init=False)
    arrived: set[int] = field(default_factory=set)  # the pieces of a direct delivery

    def become(self, state: CopyState, error: str = "") -> None:
        """The one place where `state` is written."""
        order = list(CopyState)
        if order.index(state) <= order.index(self.state):
            raise RuntimeError(f"A copy cannot go from {self.state} to {state}.")
        self.state, self.error = state, error or self.error


@dataclass(eq=False)
class Version:
    """One load of a name. Loading the name again makes a new Version, which no replica has yet."""

    name: str
    path: str  # as the client gave it
    private: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    strength: float = 0.0
    replaced: bool = False  # the name was live before
    started: float = field(default_factory=time.monotonic)
    copies: dict[Replica, Copy] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """`model` is its name on the replicas. A private one needs no escape in JSON."""
        legible = re.sub(r"[^A-Za-z0-9.-]", "_", self.name)
        self.model = f"{legible}-{self.id}" if self.private else self.name

    @property
    def barred_everywhere(self) -> bool:
        return {copy.state for copy in self.copies.values()} == {CopyState.BARRED}

    def replicas_in(self, *states: CopyState) -> list[Replica]:
        return [replica for replica, copy in self.copies.items() if copy.state in states]

    def holders(self) -> list[Replica]:
        """The replicas that acknowledged this load."""
        return self.replicas_in(CopyState.CHECKING, CopyState.SERVING, CopyState.BARRED)

    def servers(self) -> list[Replica]:
        """Where this version's rollouts may go."""
        return [replica for replica in self.replicas_in(CopyState.SERVING) if replica.up]
