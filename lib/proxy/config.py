"""The proxy's settings, and which replica may be sent which token."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from yarl import URL

from ..sync.checks import check_token, check_urls
from ..sync.courier import secret_for
from ..sync.settings import Settings
from .router import Rule


@dataclass(frozen=True)
class ProxyConfig(Settings):
    """The command's flags, checked when made. `lorasync proxy --help` explains each."""

    replicas: Sequence[str] = ()
    token_env: str | None = None
    routing: Rule = "prefix"
    imbalance: int | None = None  # the rule's default
    records: Path | None = None
    stall_s: float = 10.0
    max_body_bytes: int = 8 << 20
    replicas_file: Path | None = None
    private_names: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        if not self.replicas and not self.replicas_file:
            raise ValueError("At least one replica is needed: give --replica or --replicas-file.")
        check_urls(self.replicas)
        super().__post_init__()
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
        return check_token(token, replica)


def _hugging_face_token() -> str:
    if token := os.environ.get("HF_TOKEN"):
        return token
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or Path(cache, "huggingface")
    saved = Path(os.environ.get("HF_TOKEN_PATH") or Path(home, "token")).expanduser()
    return saved.read_text() if saved.is_file() else ""
