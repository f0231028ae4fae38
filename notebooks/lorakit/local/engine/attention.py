"""Attention over a paged KV cache, plugged into any transformers decoder.

A forward pass is one flat row that holds the new tokens of every request: first the requests with a single new token
(decoding), then those with more (prefilling).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "lorasync_paged"

# Not an argument of the model's, since some models drop the arguments that they do not know.
_cache_in_use: ContextVar["PagedCache"] = ContextVar("cache_in_use")


class PagedCache:
    """Each layer's keys and values. A step's indices are worked out on the host, and go to the device only once."""

    def __init__(self, capacity: int, device: str = "cpu") -> None:
        self._capacity, self._device = capacity, device
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Run the model's forward pass in this block."""
        token = _cache_in_use.set(self)
        try:
            yield
        finally:
            _cache_in_use.reset(token)

    def plan(self, slots: Sequence[Tensor], new_tokens: Sequence[int]) -> None:
        """`slots[i]` says where each token of request i lives in the cache; its last `new_tokens[i]` are to come."""
        self._write = torch.cat([s[-n:] for s, n in zip(slots, new_tokens, strict=True)]).to(self._device)
        decoding = list(new_tokens).count(1)
        prefilling = zip(slots[decoding:], new_tokens[decoding:], strict=True)
        # A group is attended to in one call: (slots to read, each query's position).
        groups = [(s[None], torch.arange(len(s) - n, len(s))[None]) for s, n in prefilling]
        if decoding:
            # Padding points at a slot that has been written: masking does not neutralise a NaN.
            padded = torch.nn.utils.rnn.pad_sequence(list(slots[:decoding]), True, float(slots[0][0]))
            groups.insert(0, (padded, torch.tensor([[len(s) - 1] for s in slots[:decoding]])))
        self._groups = [(read.to(self._device), positions.to(self._device)) for read, positions in groups]
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}  # most layers share theirs

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Takes (tokens, heads, width) and returns the same. `options` are those of transformers' attention."""
        if layer not in self._layers:
            self._layers[layer] = (
                key.new_empty(self._capacity, *key.shape[1:]),
                value.new_empty(self._capacity, *value.shape[1:]),
            )
        all_keys, all_values = self._layers[layer]
        all_keys[self._write] = key
        all_values[self._write] = value

        # The heads that share a key go in as further queries: with a mask, `enable_gqa` gets no fused CUDA kernel.
        key_heads, width = key.shape[1:]
        sharing = query.shape[1] // key_heads
        masks = self._masks_for(options.get("sliding_window"), sharing)
        queries = query.split([positions.numel() for _, positions in self._groups])
        outputs = []
        for (slots, _), group_query, visible in zip(self._groups, queries, masks, strict=True):
            by_key = group_query.reshape(len(slots), -1, key_heads, sharing, width).transpose(1, 2)
            output = _attention(by_key, _read(all_keys, slots), _read(all_values, slots), visible, options)
            outputs.append(output.transpose(1, 2).reshape(*group_query.shape[:2], -1))
        return torch.cat(outputs)

    def _masks_for(self, window: int | None, sharing: int) -> list[Tensor]:
        if (window, sharing) not in self._masks:
            self._masks[window, sharing] = [_visible(*group, window, sharing) for group in self._groups]
        return self._masks[window, sharing]


def _read(cache: Tensor, slots: Tensor) -> Tensor:
    """As (requests, heads, tokens, width)."""
    return cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)


def _visible(slots: Tensor, positions: Tensor, window: int | None, sharing: int) -> Tensor:
    of_each_head = positions[..., None].expand(-1, -1, sharing).flatten(1)
    distance = of_each_head[:, None, :, None] - torch.arange(slots.shape[1], device=slots.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _attention(by_key: Tensor, keys: Tensor, values: Tensor, visible: Tensor, options: dict[str, Any]) -> Tensor:
    """`by_key` and the result are (requests, key heads, tokens, heads that share a key, width)."""
    _, key_heads, tokens, sharing, width = by_key.shape
    queries = by_key.flatten(2, 3)
    scale = options.get("scaling") or width**-0.5
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    if softcap is None and sinks is None:
        output = scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
        return output.unflatten(2, (tokens, sharing))

    scores = (queries @ keys.mT).float() * scale
    if softcap is not None:  # Gemma 2
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:  # GPT-OSS: each head has one more score, which takes weight and adds no value
        of_each_query = sinks.float().view(key_heads, sharing).repeat(1, tokens)
        log_total = log_total.logaddexp(of_each_query[..., None])
    output = (scores - log_total).exp().to(values.dtype) @ values
    return output.unflatten(2, (tokens, sharing))


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None = None, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    output = _cache_in_use.get().attend(module.layer_idx, query, key, value, options)
    return output[None], None


AttentionInterface.register(NAME, _paged_attention)
