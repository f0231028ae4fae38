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
    """Each layer's keys and values. A step's indices are worked out on the host, and go to the device only once."""

    def __init__(self, capacity: int, device: str = "cpu") -> None:
        self._capacity, self._device = capacity, device
        self._layers: dict[int, Tensor] = {}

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

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Takes (tokens, heads, width) and returns the same."""
        new = torch.stack([key, value], dim=1)
        if layer not in self._layers:
            self._layers[layer] = new.new_empty(self._capacity, *new.shape[1:])
        cache = self._layers[layer]
        cache[self._write] = new
        # The heads that share a key go in as further queries: with a mask, `enable_gqa` gets no fused CUDA kernel.
        sharing = query.shape[1] // key.shape[1]
        if (window, sharing) not in self._masks:
            self._masks[window, sharing] = [_visible(*group, window, sharing) for group in self._groups]
        outputs = []
        queries = query.split([positions.numel() for _, positions in self._groups])
        for (slots, _), group_query, visible in zip(self._groups, queries, self._masks[window, sharing], strict=True):
            keys, values = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).permute(2, 0, 3, 1, 4)
            by_key = group_query.reshape(len(slots), -1, key.shape[1], sharing, key.shape[2]).transpose(1, 2)
            output = scaled_dot_product_attention(by_key.flatten(2, 3), keys, values, visible, scale=scale)
            outputs.append(output.reshape(by_key.shape).transpose(1, 2).reshape(group_query.shape))
        return torch.cat(outputs)


def _visible(slots: Tensor, positions: Tensor, window: int | None, sharing: int) -> Tensor:
    of_each_head = positions[..., None].expand(-1, -1, sharing).flatten(1)
    distance = of_each_head[:, None, :, None] - torch.arange(slots.shape[1], device=slots.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, paged: PagedCache, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("The embedded engine has no attention soft-capping or sinks. Use engine=vllm.")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    output = paged.attend(module.layer_idx, query, key, value, options["scaling"], options.get("sliding_window"))
    return output[None], None


AttentionInterface.register(NAME, _paged_attention)
