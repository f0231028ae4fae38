"""The proxy's settings, and which replica may be sent which token."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from yarl import URL

from ..sync import Expected
from ..sync.checks import _header_safe, check_urls
from ..sync.courier import secret_for
from .router import Rule

_LEAST = {"imbalance": 0, "max_staleness": 0, "rank": 1, "context": 1}


@dataclass(frozen=True)
class ProxyConfig:
    """The command's flags, checked when made. `lorasync proxy --help` explains each."""

    replicas: Sequence[str] = ()
    token_env: str | None = None
    sync: Literal["overlap", "pause"] = "overlap"
    routing: Rule = "prefix"
    imbalance: int | None = None  # the rule's default
    expected: Expected = field(default_factory=Expected)
    records: Path | None = None
    check_policy: bool = True

    load_timeout_s: float = 300.0
    grace_s: float = 10.0
    retry_s: float = 0.25
    poll_s: float = 1.0
    silent_s: float = 6.0
    stall_s: float = 10.0
    pause_lease_s: float = 10.0
    max_body_bytes: int = 8 << 20
    replicas_file: Path | None = None
    transport: Literal["bucket", "direct"] = "bucket"

    def __post_init__(self) -> None:
        if not self.replicas and not self.replicas_file:
            raise ValueError("At least one replica is needed: give --replica or --replicas-file.")
        check_urls(self.replicas)
        if self.sync not in ("overlap", "pause"):
            raise ValueError(f"sync must be overlap or pause, not {self.sync!r}.")
        for name, value in (vars(self) | vars(self.expected)).items():
            if name.endswith("_s") and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
            if name in _LEAST and value is not None and value < _LEAST[name]:
                raise ValueError(f"{name} must be {_LEAST[name]} or more, not {value}.")
        for replica in self.replicas:
            self.token_for(replica)
        secret_for(self.transport)

    def token_for(self, replica: str) -> str | None:
        """The named variable's token for every replica, or else the Hub token for Jobs alone."""
        url = URL(replica)
        if self.token_env:
            token = os.environ.get(self.token_env, "").strip()
            # The name is not repeated: someone will pass the token itself here.
            if_missing = "The variable that --token-env names is not set."
        elif url.scheme == "https" and (url.host or "").endswith(".hf.jobs"):
            token = _hugging_face_token().strip()
            if_missing = f"{url.host} needs a token: set HF_TOKEN or run `hf auth login`."
        else:
            return None
        if not token:
            raise ValueError(if_missing)
        return _header_safe(token, "The token")


def _hugging_face_token() -> str:
    if token := os.environ.get("HF_TOKEN"):
        return token
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or Path(cache, "huggingface")
    saved = Path(os.environ.get("HF_TOKEN_PATH") or Path(home, "token")).expanduser()
    return saved.read_text() if saved.is_file() else ""
