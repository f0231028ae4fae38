"""One vLLM server: how to call it, and what is known about it."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

CALL_TIMEOUT_S = 4.0
TRANSPORT_ERRORS = (aiohttp.ClientError, OSError)  # TimeoutError is an OSError


class Trouble(Exception):
    """A call failed in a way that may pass. `status` is None if no reply came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Reply(NamedTuple):
    status: int
    text: str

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
        return f"{self.status} {' '.join((self.error or self.text).split())[:400]}".strip()


class Replica:
    def __init__(self, index: int, url: str, session: aiohttp.ClientSession, token: str | None = None) -> None:
        self.index, self.url, self.session, self._token = index, url.rstrip("/"), session, token
        self.headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}
        self.up = False
        self.why_down = "not reached yet"
        self.unusable = False  # down for a reason that waiting will not mend
        self.paused = False
        self.answered = 0
        self.listed: dict[str, dict[str, Any]] = {}  # its /v1/models at the last look, base model first
        self.idle_base: Sequence[Sequence[float]] | None = None  # for the policy check
        self.rollouts: dict[asyncio.Timeout, str] = {}  # the open ones, and the model each names

    def __str__(self) -> str:
        return f"replica {self.index} ({self.url})"

    def reply(self, status: int, body: bytes) -> Reply:
        text = body.decode(errors="replace")
        return Reply(status, text.replace(self._token, "[token]") if self._token else text)

    async def call(self, method: str, path: str, body: Any = None, timeout: float = CALL_TIMEOUT_S) -> Reply:
        url, data = URL(self.url + path, encoded=True), None if body is None else msgspec.json.encode(body)
        try:
            # No redirects: the token is for this host alone.
            async with (
                asyncio.timeout(timeout),
                self.session.request(method, url, data=data, headers=self.headers, allow_redirects=False) as response,
            ):
                return self.reply(response.status, await response.read())
        except TRANSPORT_ERRORS as error:
            raise Trouble(f"{method} {path}: {describe(error)}") from error

    async def ok(self, method: str, path: str, body: Any = None, timeout: float = CALL_TIMEOUT_S) -> str:
        reply = await self.call(method, path, body, timeout)
        if reply.status != 200:
            raise Trouble(f"{method} {path}: {reply}", reply.status)
        return reply.text

    async def json(self, method: str, path: str, shape: Any, body: Any = None, timeout: float = CALL_TIMEOUT_S) -> Any:
        try:
            return msgspec.json.decode(await self.ok(method, path, body, timeout), type=shape)
        except msgspec.DecodeError as error:
            raise Trouble(f"{method} {path}: not vLLM's reply ({error})") from error

    async def list_models(self) -> dict[str, dict[str, Any]]:
        cards = (await self.json("GET", "/v1/models", _Models)).data
        if not cards:
            raise Trouble("GET /v1/models: no model is listed")
        self.listed = {str(card.get("id")): card for card in cards}
        return self.listed

    def interrupt(self, model: str | None = None) -> None:
        """End the open rollouts, or those of one model, with a timeout, so that their handlers try elsewhere."""
        for deadline, name in self.rollouts.items():
            if model in (None, name) and not deadline.expired():
                deadline.reschedule(0)


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


def describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientResponseError):  # its text can quote what the other side sent
        return "a malformed reply"
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
