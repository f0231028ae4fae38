"""Completion requests and replies in vLLM's shapes."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from .adapters import Adapter
from .core import Engine, Request
from .sampling import Sampling

Fraction = Annotated[float, Meta(ge=0, le=1)]
Zero = Annotated[float, Meta(ge=0, le=0)]
_AS_GIVEN = ("temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos")


class Completion(msgspec.Struct):
    """A completion or chat request. Settings the engine lacks accept only their neutral value."""

    model: str | None = None
    prompt: list[int] | str | None = None
    messages: list[dict[str, str]] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = 16
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_k: int = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Fraction = 0.0
    seed: int | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    prompt_logprobs: Literal[0] | None = None
    ignore_eos: bool = False
    stop_token_ids: list[int] | None = None
    cache_salt: str | None = None
    stream: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    n: Literal[1] = 1
    repetition_penalty: Annotated[float, Meta(ge=1, le=1)] = 1.0
    presence_penalty: Zero = 0.0
    frequency_penalty: Zero = 0.0
    min_tokens: Literal[0] = 0
    stop: None = None
    response_format: None = None
    structured_outputs: None = None
    logit_bias: None = None
    allowed_token_ids: None = None
    tools: None = None

    def to_request(self, engine: Engine, adapter: Adapter | None) -> Request:
        if self.messages:
            prompt = engine.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True, return_dict=False)
        else:
            prompt = engine.tokenizer.encode(self.prompt) if isinstance(self.prompt, str) else self.prompt
        if not prompt:
            raise ValueError("The prompt cannot be empty.")
        if min(prompt) < 0 or max(prompt) >= engine.model.config.vocab_size:
            raise ValueError("A token id is out of vocabulary.")
        context = engine.config.max_model_len
        max_tokens = self.max_tokens or max(context - len(prompt), 1)
        if len(prompt) + max_tokens > context:
            asked = f"the prompt has {len(prompt)} and {max_tokens} more were requested"
            raise ValueError(f"This model's maximum context length is {context} tokens, but {asked}.")
        settings = {name: getattr(self, name) for name in _AS_GIVEN}
        settings |= {"logprobs": self.logprobs or 0, "prompt_logprobs": self.prompt_logprobs is not None}
        sampling = Sampling(max_tokens, stop_token_ids=tuple(self.stop_token_ids or ()), **settings)
        return Request(prompt, sampling, adapter, self.cache_salt)

    def reply(self, request: Request, tokenizer: Any, start: int = 0) -> dict[str, Any]:
        """The reply for the tokens from `start` on: all of them, or a stream's next chunk."""
        finish_reason, output = request.finish_reason, request.output[:]  # in this order: the engine may be mid-step
        before, whole = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (output[:start], output))
        text = whole.removeprefix(before)
        choice: dict[str, Any] = {"index": 0, "finish_reason": finish_reason, "logprobs": None}
        if self.messages:
            choice["delta" if self.stream else "message"] = {"role": "assistant", "content": text}
        else:
            choice["text"] = text
        if self.return_token_ids:
            choice |= {"token_ids": output[start:], "prompt_token_ids": request.prompt}
        if self.logprobs is not None:
            label = "token_id:{}".format if self.return_tokens_as_token_ids else tokenizer.decode
            top = [{label(t): value for t, value in row.items()} for row in request.logprobs[start : len(output)]]
            sampled = [request.logprobs[i][output[i]] for i in range(start, len(output))]
            tokens = [next(iter(row)) for row in top]
            choice["logprobs"] = {"tokens": tokens, "token_logprobs": sampled, "top_logprobs": top}
        if self.prompt_logprobs is not None:
            scored = zip(request.prompt[1:], request.prompt_logprobs, strict=False)
            choice["prompt_logprobs"] = [None, *({t: {"logprob": value, "rank": rank}} for t, (value, rank) in scored)]
        usage = {
            "prompt_tokens": len(request.prompt),
            "completion_tokens": len(output),
            "total_tokens": len(request.prompt) + len(output),
            "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
        }
        kind = "chat.completion" if self.messages else "text_completion"
        return {"id": f"cmpl-{id(request):x}", "object": kind, "model": self.model, "choices": [choice], "usage": usage}
