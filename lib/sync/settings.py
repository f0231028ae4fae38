"""What can be chosen of a sync. `lorasync proxy --help` explains the timings."""

from dataclasses import dataclass, field
from typing import Literal

_CHOICES = {"transport": ("bucket", "direct"), "sync": ("overlap", "pause")}
_LEAST = {"imbalance": 0, "max_staleness": 0, "rank": 1, "context": 1}


@dataclass(frozen=True)
class Expected:
    """What the trainer needs. With None, replicas are only compared with each other."""

    model: str | None = None
    max_staleness: int | None = None
    rank: int | None = None
    logprobs_mode: str = "processed_logprobs"
    context: int | None = None  # the most tokens in a prompt and its reply


@dataclass(frozen=True, kw_only=True)
class Settings:
    """They are checked when made, with any numbers that a subclass adds."""

    expected: Expected = field(default_factory=Expected)
    transport: Literal["bucket", "direct"] = "bucket"
    sync: Literal["overlap", "pause"] = "overlap"
    check_policy: bool = True
    private_names: bool = False  # each load has a name of its own on the replicas
    load_timeout_s: float = 300.0
    grace_s: float = 10.0
    retry_s: float = 0.25
    poll_s: float = 1.0
    silent_s: float = 6.0
    pause_lease_s: float = 10.0

    def __post_init__(self) -> None:
        for name, value in (vars(self) | vars(self.expected)).items():
            if name in _CHOICES and value not in _CHOICES[name]:
                raise ValueError(f"{name} must be {' or '.join(_CHOICES[name])}, not {value!r}.")
            if name.endswith("_s") and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
            if name in _LEAST and value is not None and value < _LEAST[name]:
                raise ValueError(f"{name} must be {_LEAST[name]} or more, not {value}.")
