"""A second device with no GPU behind it. It answers to `cuda` or `mps`, and refuses to mix its tensors with the CPU's.

Its tensors wrap CPU tensors, so it computes what a CPU does, also in 16 bits. It says nothing of kernels, memory or
speed. It cannot be unplugged, so it needs a process of its own: `support.cards.environment` gives one.
"""

import functools
import os
import sys
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from support.cards import CARDS

NAME = "simulated"
FACTORIES = ("tensor", "as_tensor", "arange", "empty", "zeros", "ones", "full", "rand", "randn", "eye")

aten = torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
card = SimpleNamespace(name=None, count=1)
counts = Counter()  # `operations`, and `crossings`: each time that the host would have to wait for the card


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        if inner.dtype == torch.float64 and card.name == "Mac":
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        with torch.inference_mode(inner.is_inference()):
            wrapper = cls._make_wrapper_subclass(cls, inner.shape, device=f"{NAME}:0", **layout)
        wrapper.held = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operation, types, args, options=None):
        options = dict(options or {})
        if operation.overloadpacket in (aten.to, aten.item, aten.is_nonzero):  # inference mode leaves these whole
            return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **options)
        tensors = []
        _each_tensor(tensors.append, [args, options])
        _refuse_a_mix(operation, args, tensors)
        if card.name == "Mac" and operation is aten.mm.out and not options["out"].is_contiguous():
            raise RuntimeError("On macOS 14 and 15, a product that is written into a slice comes out wrong.")
        target = options.get("device")
        leaves_the_card = target is not None and target.type != NAME
        counts["operations"] += not operation.is_view
        counts["crossings"] += leaves_the_card or operation in (aten._local_scalar_dense.default, aten.nonzero.default)
        if target is not None and not leaves_the_card:
            options["device"] = "cpu"
        result = operation(*_each_tensor(_inner, args), **_each_tensor(_inner, options))
        if leaves_the_card or (operation is aten.copy_.default and not isinstance(args[0], OnCard)):
            return result
        given = {id(_inner(tensor)): tensor for tensor in tensors} if operation._schema.is_mutable else {}
        return _each_tensor(lambda part: given[id(part)] if id(part) in given else OnCard(part), result)

    is_cuda = property(lambda _: _kind() == "cuda")
    is_mps = property(lambda _: _kind() == "mps")

    def tolist(self):
        return self.detach().cpu().tolist()

    def untyped_storage(self):  # safetensors and PEFT look for tensors that share one
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __repr__(self):
        return f"OnCard({self.held})"

    def __format__(self, spec):
        return format(self.held, spec)


def _each_tensor(change, value):
    """torch's own `tree_map` would double the cost of an operation."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _each_tensor(change, part) for key, part in value.items()}
    return type(value)([_each_tensor(change, part) for part in value]) if isinstance(value, list | tuple) else value


def _inner(tensor):
    return tensor.held if isinstance(tensor, OnCard) else tensor


def _refuse_a_mix(operation, args, tensors):
    """As CUDA does. It allows a copy, a CPU scalar, and CPU indices into a tensor of its own."""
    behind = [tensor for tensor in tensors if not isinstance(tensor, OnCard)]
    if operation in INDEXING:
        indices = [index for index in args[1] if index is not None]
        counts["crossings"] += any(index.dtype == torch.bool or index.is_cpu for index in indices)
        behind = [tensor for tensor in behind if not any(tensor is index for index in indices)]
    writes_to_the_cpu = operation._schema.is_mutable and behind and behind[0] is tensors[0]
    if operation is aten.copy_.default:
        counts["crossings"] += bool(behind)
    elif writes_to_the_cpu or any(tensor.dim() for tensor in behind):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {_kind()}:0 and cpu.")


def _kind():
    return CARDS[card.name][0]


@functools.cache
def _is_visible():
    """Like the driver, it reads the variable once."""
    return _kind() == "mps" or os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _is_the_card(value):
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] in (_kind(), NAME)


def _translating(function):
    @functools.wraps(function)
    def call(*args, **options):
        args, options = tree_map(lambda value: f"{NAME}:0" if _is_the_card(value) else value, (args, options))
        return function(*args, **options)

    return call


def _making_on_the_cpu(factory):
    @functools.wraps(factory)
    def make(*args, device=None, pin_memory=False, **options):
        if not _is_the_card(device):
            return factory(*args, device=device, **options)
        counts["crossings"] += factory.__name__ in ("tensor", "as_tensor")
        return OnCard(factory(*_each_tensor(_inner, args), device="cpu", **options))

    return make


def _new_tensor(like, data, dtype=None):
    return torch.tensor(data, dtype=dtype or like.dtype, device=like.device)


def _kernel(operation):
    """For what torch's own C++ makes on the card."""

    def make(*args, **options):
        if not _is_visible():
            raise RuntimeError("No CUDA GPUs are available")
        return OnCard(operation(*args, **options | {"device": "cpu"}))

    return make


def _in_16_bits(operation):
    def cast(tensor):
        return tensor.to(torch.get_autocast_dtype(NAME)) if tensor.is_floating_point() else tensor

    def call(*args, **options):
        with torch.autocast(NAME, enabled=False):
            counts[str(torch.get_autocast_dtype(NAME))] += 1
            return operation(*_each_tensor(cast, args), **options)

    return call


class _Backend(_DummyBackendModule):
    def is_available(self):
        return _is_visible()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def plug_in(name):
    card.name = name
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that tied weights stay tied
    card.kernels = kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for operation in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
        kernels.impl(operation, _kernel(operation), "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operation in (aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default):
        kernels.impl(operation, _in_16_bits(operation), "AutocastPrivateUse1")

    _device_constructors()  # `with torch.device(...)` must go on knowing the real ones
    for factory in FACTORIES:
        setattr(torch, factory, _making_on_the_cpu(getattr(torch, factory)))
    OnCard.new_tensor = _new_tensor
    torch.Tensor.to, torch.nn.Module.to = _translating(torch.Tensor.to), _translating(torch.nn.Module.to)
    _answer_for_the_drivers()
    if log := os.environ.get("SIMULATED_CARD_LOG"):
        _sign_on_first_use(log)


def _answer_for_the_drivers():
    def properties(_=None):
        _, generation, gb = CARDS[card.name]
        return SimpleNamespace(name=card.name, major=generation, minor=0, total_memory=gb * 1e9)

    cuda = torch.cuda
    cuda.is_available = lambda: _kind() == "cuda" and _is_visible()
    cuda.device_count = lambda: card.count * cuda.is_available()
    cuda.get_device_properties, cuda.current_device = properties, lambda: 0
    cuda.set_device = cuda.random.set_rng_state = lambda *_: None
    cuda.random.get_rng_state = torch.get_rng_state
    cuda.get_arch_list = list
    cuda.is_current_stream_capturing = lambda: False
    torch.backends.mps.is_available = torch.backends.mps.is_built = functools.wraps(len)(lambda: _kind() == "mps")
    torch.mps.recommended_max_memory = lambda: properties().total_memory
    torch.mps.driver_allocated_memory = torch.mps.current_allocated_memory = lambda: 0
    torch.mps.empty_cache = torch.accelerator.empty_cache = lambda: None


def _sign_on_first_use(log):
    """Each process that puts a tensor on the card adds its command line to this file."""
    make = OnCard.__new__

    def sign(cls, inner):
        with open(log, "a") as file:
            print(*sys.orig_argv[1:], file=file)
        OnCard.__new__ = staticmethod(make)
        return make(cls, inner)

    OnCard.__new__ = staticmethod(sign)
