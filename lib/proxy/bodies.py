"""Reads the few fields that the proxy needs. All but the model's name is forwarded as it came."""

import functools
from typing import Annotated, Any

import msgspec

from ..sync.replica import Trouble

ROLLOUT_ROUTES = ("/v1/completions", "/v1/chat/completions", "/inference/v1/generate")
Prompt = list[int] | str
_OptionalText = str | None
_Fields = dict[str, msgspec.Raw]  # Raw keeps each value's bytes, a 63-bit seed's included
_decoder = functools.cache(msgspec.json.Decoder)  # making one takes longer than a short body does


class BadRequest(Exception):
    """The body cannot be what the route expects."""


class Rollout:
    """A request to one of ROLLOUT_ROUTES. It is scanned only once, since a prompt can be long."""

    def __init__(self, route: str, body: bytes) -> None:
        self._fields = decode(body, _Fields)
        self.model: str | None = self._read("model", _OptionalText)
        self.cache_salt: str | None = self._read("cache_salt", _OptionalText)
        self.prompt: Prompt
        if route == "/v1/completions":
            self.prompt = _prompt(bytes(self._fields.get("prompt", b"null")))
        elif route == "/v1/chat/completions":
            # In the template's order, so that a next turn starts with the text of this one.
            tools, messages = self._read("tools", Any), self._read("messages", list[dict])
            parts = [tools, *messages] if tools else messages
            self.prompt = "".join(msgspec.json.encode(p, order="sorted").decode() for p in parts)
        else:
            self.prompt = self._read("token_ids", list[int])

    def with_model(self, model: str) -> bytes:
        return msgspec.json.encode(self._fields | {"model": model})

    def _read(self, key: str, shape: Any) -> Any:
        return decode(self._fields.get(key, b"null"), shape, f", in `{key}`")


class Load(msgspec.Struct):
    """The body of /v1/load_lora_adapter."""

    lora_name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    lora_path: Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class Usage(msgspec.Struct):
    """A reply's token counts."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: dict[str, Any] | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None


def decode(body: bytes, shape: Any, where: str = "") -> Any:
    try:
        return _decoder(shape).decode(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"Invalid request body: {error}{where}") from None


@functools.lru_cache(maxsize=4)  # a group's rollouts arrive together, with one prompt
def _prompt(text: bytes) -> Prompt:
    try:
        return decode(text, Prompt, ", in `prompt`")
    except BadRequest as single:
        try:  # a batch goes where its first prompt would
            return decode(text, Annotated[list[Prompt], msgspec.Meta(min_length=1)])[0]
        except BadRequest:
            raise single from None


def usage(reply: bytes) -> Usage:
    """Raises Trouble unless the reply is a whole answer."""
    try:
        decoded = msgspec.json.decode(reply, type=_Reply)
    except msgspec.DecodeError as error:
        raise Trouble(f"not vLLM's reply ({error})") from error
    # A vLLM that is shutting down answers 200 with what it has so far, and TRL would train on that.
    if any(choice.finish_reason == "abort" for choice in decoded.choices):
        raise Trouble("it aborted the rollout", status=200)
    return decoded.usage or Usage()
