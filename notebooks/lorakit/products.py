"""Products with a model's frozen weights, by the fastest route that this CPU has.

For float32, torch calls MKL. It also ships oneDNN, which is about twice as fast on the CPU that we measured
(docs/benchmarks.md). Every other device, precision and CPU keeps torch's own route.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

LEAST_WEIGHTS = 1 << 16  # with fewer, calling oneDNN takes longer than it saves


@functools.cache
def has_onednn() -> bool:
    """On x86 only: on a Mac, torch already calls Apple's own fast library."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LEAST_WEIGHTS and has_onednn()


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`. Where a gradient may be needed, call `frozen_product`."""
    if not torch.compiler.is_compiling() and suits_onednn(weight) and rows.numel():
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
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


def use_onednn(model: nn.Module, *, few_rows: bool = False) -> None:
    """Route the model's frozen linear layers through `frozen_product`.

    With `few_rows`, as in generation, reading the weights takes most of the time. They are then stored by column,
    which is the order that oneDNN reads them in. Their values and shapes stay.
    """
    for layer in model.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad and suits_onednn(layer.weight):
            if few_rows:
                layer.weight.data = layer.weight.T.contiguous().T
            vars(layer)["forward"] = functools.partial(frozen_product, weight=layer.weight, bias=layer.bias)
