"""Attention over a paged KV cache, plugged into any transformers decoder.

A forward pass is one flat row that holds the new tokens of every request: first the requests with a single new token
(decoding), then those with more (prefilling).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "lorasync_paged"


class PagedCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, Tensor] = {}

    def plan(self, slots: Sequence[Tensor], new_tokens: Sequence[int]) -> None:
        """`slots[i]` says where each token of request i lives in the cache; its last `new_tokens[i]` are to come."""
        self._write = torch.cat([s[-n:] for s, n in zip(slots, new_tokens, strict=True)])
        decoding = list(new_tokens).count(1)
        # A group is attended to in one call: (slots to read, each query's position).
        self._groups = [
            (s[None], torch.arange(len(s) - n, len(s))[None])
            for s, n in zip(slots[decoding:], new_tokens[decoding:], strict=True)
        ]
        if decoding:
            # Padding points at a slot that has been written: masking does not neutralise a NaN.
            padded = torch.nn.utils.rnn.pad_sequence(list(slots[:decoding]), True, float(slots[0][0]))
            self._groups.insert(0, (padded, torch.tensor([[len(s) - 1] for s in slots[:decoding]])))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Takes (tokens, heads, width) and returns the same."""
        new = torch.stack([key, value], dim=1)
        if layer not in self._layers:
            self._layers[layer] = new.new_empty(self._capacity, *new.shape[1:])
        cache = self._layers[layer]
        cache[self._write] = new
        outputs = []
        queries = query.split([positions.numel() for _, positions in self._groups])
        for (slots, positions), group_query in zip(self._groups, queries, strict=True):
            keys, values = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).permute(2, 0, 3, 1, 4)
            distance = positions[:, None, :, None] - torch.arange(slots.shape[1])
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            group_query = group_query.unflatten(0, positions.shape).transpose(1, 2)
            output = scaled_dot_product_attention(group_query, keys, values, visible, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, paged: PagedCache, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("The embedded engine has no attention soft-capping or sinks. Use engine=vllm.")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    output = paged.attend(module.layer_idx, query, key, value, options["scaling"], options.get("sliding_window"))
    return output[None], None


AttentionInterface.register(NAME, _paged_attention)
