"""Reads the few fields that the proxy needs. All but the model's name is forwarded as it came."""

import functools
from typing import Annotated, Any

import msgspec

from ..sync.replica import Trouble

Prompt = list[int] | str


class BadRequest(Exception):
    """The body cannot be what the route expects."""


class Rollout(msgspec.Struct, kw_only=True):
    """What routing needs of a request. Each route has a subclass."""

    model: str | None = None
    cache_salt: str | None = None

    def beginning(self) -> Prompt:
        raise NotImplementedError


class _Completion(Rollout):
    prompt: msgspec.Raw

    def beginning(self) -> Prompt:
        return _prompt(bytes(self.prompt))


class _Chat(Rollout):
    messages: list[dict[str, Any]]
    tools: Any = None

    def beginning(self) -> Prompt:
        # In the template's order, so that a next turn starts with the text of this one.
        parts = [self.tools, *self.messages] if self.tools else self.messages
        return b"".join(msgspec.json.encode(part, order="sorted") for part in parts).decode()


class _Generate(Rollout):
    token_ids: list[int]

    def beginning(self) -> Prompt:
        return self.token_ids


ROLLOUT_ROUTES = {"/v1/completions": _Completion, "/v1/chat/completions": _Chat, "/inference/v1/generate": _Generate}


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
