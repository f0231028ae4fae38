"""Products with a model's frozen weights, by the fastest route that this CPU has.

For float32, torch calls MKL. It also ships oneDNN, which was up to twice as fast on the CPUs that we tried.
Every other device, precision and CPU keeps torch's own route.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .sizes import GB, MOST_PACKED_GB

LEAST_WEIGHTS = 1 << 16  # with fewer, calling oneDNN takes longer than it saves
_USUAL_ROWS = 16  # a hint for packing. Any number of rows works


@functools.cache
def has_onednn() -> bool:
    """On x86 only: on a Mac, torch already calls Apple's own fast library."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LEAST_WEIGHTS and has_onednn()


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`. Where a gradient may be needed, call `frozen_product`."""
    if not torch.compiler.is_compiling() and suits_onednn(weight):
        return _onednn_product(rows, weight, bias)
    return linear(rows, weight, bias)


def frozen_product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`product`, with a gradient for `rows` alone."""
    if rows.requires_grad and suits_onednn(weight):
        return _FrozenProduct.apply(rows, weight, bias)
    return product(rows, weight, bias)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> Any:
        return product(by_output, ctx.weight.T), None, None


def use_onednn(model: nn.Module) -> None:
    """Route the model's frozen linear layers through `frozen_product`."""
    for layer in _suited_layers(model):
        vars(layer)["forward"] = functools.partial(frozen_product, weight=layer.weight, bias=layer.bias)


def use_onednn_to_generate(model: nn.Module) -> None:
    """`use_onednn`, for a model that needs no gradients and gets few rows at a time.

    Reading the weights then takes most of the time. So a small model gets a packed copy of them, in the order in which
    oneDNN reads them. The originals stay, since some models read `layer.weight` themselves.
    """
    if sum(weight.nbytes for weight in model.parameters()) > MOST_PACKED_GB * GB:
        use_onednn(model)
        return
    for layer in _suited_layers(model):
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_ROWS)
        vars(layer)["forward"] = functools.partial(_onednn_product, weight=packed, bias=layer.bias)


def _suited_layers(model: nn.Module) -> list[nn.Linear]:
    linear_layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    return [layer for layer in linear_layers if not layer.weight.requires_grad and suits_onednn(layer.weight)]


def _onednn_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not rows.numel():  # as for an expert that no token chose. oneDNN would raise
        return rows.new_empty(*rows.shape[:-1], weight.shape[0])
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
