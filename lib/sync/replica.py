"""One vLLM server: how to call it, and what is known about it."""

import asyncio
import errno
import functools
import re
import resource
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import aiohttp
import msgspec
from yarl import URL

CALL_TIMEOUT_S = 4.0
NOT_REACHED = "not reached yet"
TRANSPORT_ERRORS = (aiohttp.ClientError, OSError)  # TimeoutError is an OSError
_LONG_SECRET = 20  # characters. A shorter one may also be a word of vLLM's own
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_Headers = dict[str, str] | None


class Trouble(Exception):
    """A call failed in a way that may pass. `status` is None if no reply came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def ours(self) -> bool:
        """This process could open no connection, so the replica is not to blame."""
        return getattr(self.__cause__, "errno", None) in _NO_DESCRIPTORS


@dataclass(frozen=True, repr=False)
class Reply:
    """What a replica or its gateway answered. It may quote a secret, so show only `str(reply)`."""

    status: int
    text: str
    secrets: Sequence[str]

    @property
    def error(self) -> str | None:
        """vLLM's own error message. None when something else answered, such as a gateway."""
        try:
            return str(msgspec.json.decode(self.text)["error"]["message"])
        except (msgspec.DecodeError, KeyError, TypeError):
            return None

    @property
    def no_such_route(self) -> bool:
        return self.status == 404 and self.text.replace(" ", "") == '{"detail":"NotFound"}'

    def __str__(self) -> str:
        words = self.masked(self.error or self.text).split()
        return f"{self.status} {' '.join(words)[:400]}".strip()

    def parsed(self, shape: Any, asked: str) -> Any:
        """The body of a success, as text if `shape` is None. Raises Trouble for all else."""
        if self.status != 200:
            raise Trouble(f"{asked}: {self}", self.status)
        try:
            return self.text if shape is None else msgspec.json.decode(self.text, type=shape)
        except msgspec.DecodeError as error:
            raise Trouble(f"{asked}: not vLLM's reply ({error})") from error

    def masked(self, text: str) -> str:
        for secret in self.secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[token]", text)
        return text


class Standing(StrEnum):
    """Whether a replica is in use. Only the `Watcher` changes it."""

    DOWN = "down"  # not reached yet, or set aside; it must pass the start-up checks
    UP = "up"
    SUSPECT = "suspect"  # up, but it failed a health check: rollouts go elsewhere if they can
    UNUSABLE = "unusable"  # down for a reason that waiting will not mend
    SHUT_OUT = "shut out"  # the same, but the start-up checks cannot see it, so it never returns


class Replica:
    """A client for one server, and the facts about it. A field's comment names its one writer."""

    def __init__(self, index: int, url: str, session: aiohttp.ClientSession, token: str | None) -> None:
        self.index, self.url, self.session = index, url.rstrip("/"), session
        self.secrets = [token] if token else []  # a Courier adds the receiver's
        self.headers = {"Content-Type": "application/json"}
        if token:
            self.headers["Authorization"] = f"Bearer {token}"
        self.standing = Standing.DOWN  # Watcher
        self.why_down = NOT_REACHED  # Watcher
        self.paused = False  # Pause
        self.loading = False  # Installer: vLLM makes no token while it reads an adapter
        self.listed: dict[str, dict[str, Any]] = {}  # Replica: /v1/models, base model first
        self.idle_base: Sequence[Sequence[float]] | None = None  # Inspector: base model's scores
        self.rollouts: dict[asyncio.Timeout, str] = {}  # Forwarder: the open ones, and their models
        self.healthy_at = float("-inf")  # Watcher
        self.answered_at = float("-inf")  # Replica
        self.failures = 0  # Replica: rollouts that failed since the last answer

    @property
    def up(self) -> bool:
        return self.standing in ("up", "suspect")

    @property
    def unusable(self) -> bool:
        return self.standing in (Standing.UNUSABLE, Standing.SHUT_OUT)

    @property
    def base_model(self) -> str:
        return next(iter(self.listed))

    @property
    def adapters(self) -> dict[str, str]:
        """The path of each adapter that it listed."""
        return {name: str(card.get("root")) for name, card in self.listed.items() if card.get("parent")}

    def is_base(self, model: str | None) -> bool:
        return not model or (model in self.listed and not self.listed[model].get("parent"))

    def __str__(self) -> str:
        return f"replica {self.index} ({self.url})"

    def reply(self, status: int, body: bytes) -> Reply:
        text = body.decode(errors="replace")
        for secret in self.secrets:
            if len(secret) >= _LONG_SECRET:
                text = text.replace(secret, "[token]")
        return Reply(status, text, self.secrets)

    def request(
        self, method: str, url: URL, data: bytes | None, headers: _Headers = None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = self.headers | headers if headers else self.headers
        # No redirects: the token is for this host alone.
        return self.session.request(method, url, data=data, headers=headers, allow_redirects=False)

    async def call(
        self, method: str, path: str, body: Any = None, timeout: float = CALL_TIMEOUT_S, headers: _Headers = None
    ) -> Reply:
        """Bytes are sent as they are, and any other body as JSON."""
        url = URL(self.url + path, encoded=True)
        data = body if isinstance(body, bytes | None) else msgspec.json.encode(body)
        try:
            async with asyncio.timeout(timeout), self.request(method, url, data, headers) as response:
                return self.reply(response.status, await response.read())
        except TRANSPORT_ERRORS as error:
            raise Trouble(f"{method} {path}: {describe(error)}") from error

    async def ask(self, method: str, path: str, shape: Any = None, **options: Any) -> Any:
        """A `call` that must succeed. Gives the body in this shape, or else as text."""
        return (await self.call(method, path, **options)).parsed(shape, f"{method} {path}")

    async def list_models(self) -> dict[str, dict[str, Any]]:
        cards = (await self.ask("GET", "/v1/models", object_with("data", list[dict]))).data
        if not cards:
            raise Trouble("GET /v1/models: no model is listed")
        self.listed = {str(card.get("id")): card for card in cards}
        return self.listed

    async def make_a_token(self) -> None:
        body = {"model": self.base_model, "prompt": "Hi", "max_tokens": 1}
        await self.ask("POST", "/v1/completions", body=body)
        self.note_answer()

    def note_answer(self) -> None:
        self.answered_at = time.monotonic()
        self.failures = 0

    def note_failure(self) -> None:
        self.failures += 1

    def interrupt(self, model: str | None = None) -> None:
        """End the open rollouts, or those of one model, so that their handlers try elsewhere."""
        for deadline, name in self.rollouts.items():
            if model in (None, name) and not deadline.expired():
                deadline.reschedule(0)


@functools.cache
def object_with(key: str, kind: Any) -> Any:
    """The shape of a reply of which only one field matters."""
    return msgspec.defstruct("Reply", [(key, kind)])


def new_session() -> aiohttp.ClientSession:
    # With a limit, control calls would queue behind rollouts. vLLM closes idle connections at 5 s.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),  # none: each call sets its own
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=8 << 20,  # limits a line of a stream, and the first may list a long prompt
    )


def describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientResponseError):  # its text can quote the other side
        return "a malformed reply"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if getattr(error, "errno", None) in _NO_DESCRIPTORS:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"this process has used its {limit} file descriptors, two a rollout. Raise `ulimit -n`"
    return str(error) or type(error).__name__
