"""Reads the few fields that the proxy needs. The bytes themselves are forwarded as they came."""

import functools
from typing import Annotated, Any, NamedTuple

import msgspec

from ..sync.replica import Trouble

Prompt = list[int] | str


class BadRequest(Exception):
    """The body cannot be what the route expects."""


class Rollout(NamedTuple):
    """What routing needs of a request."""

    model: str | None
    prompt: Prompt
    cache_salt: str | None


class _Common(msgspec.Struct, kw_only=True):
    model: str | None = None
    cache_salt: str | None = None


class _Completion(_Common):
    prompt: msgspec.Raw


class _Chat(_Common):
    messages: list[dict[str, Any]]
    tools: Any = None


class _Generate(_Common):
    token_ids: list[int]


class Load(msgspec.Struct):
    """The body of /v1/load_lora_adapter."""

    lora_name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    lora_path: Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class Unload(msgspec.Struct):
    """The body of /v1/unload_lora_adapter."""

    lora_name: str


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    """A reply's token counts."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None


def decode(body: bytes, shape: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"Invalid request body: {error}") from None


@functools.lru_cache(maxsize=4)  # a group's rollouts arrive together, with one prompt
def _prompt(text: bytes) -> Prompt:
    try:
        return decode(text, Prompt)
    except BadRequest as single:
        try:  # a batch goes where its first prompt would
            return decode(text, Annotated[list[Prompt], msgspec.Meta(min_length=1)])[0]
        except BadRequest:
            raise BadRequest(f"{single}, in `prompt`") from None


def _completion(body: bytes) -> Rollout:
    request = decode(body, _Completion)
    return Rollout(request.model, _prompt(bytes(request.prompt)), request.cache_salt)


def _chat(body: bytes) -> Rollout:
    request = decode(body, _Chat)
    # In the template's order, so that a next turn starts with the text of this one.
    parts = [request.tools, *request.messages] if request.tools else request.messages
    text = b"".join(msgspec.json.encode(part, order="sorted") for part in parts).decode()
    return Rollout(request.model, text, request.cache_salt)


def _generate(body: bytes) -> Rollout:
    request = decode(body, _Generate)
    return Rollout(request.model, request.token_ids, request.cache_salt)


ROLLOUT_ROUTES = {"/v1/completions": _completion, "/v1/chat/completions": _chat, "/inference/v1/generate": _generate}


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


def with_model(body: bytes, model: str) -> bytes:
    # Raw keeps every other value's bytes, a 63-bit seed's included.
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    return msgspec.json.encode(fields | {"model": model})
