"""Steers torch around its known faults and slow paths. Importing this does not import torch."""

import os
import platform

_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_TRLS_HEAD_CHUNK = 8192
_LEAST_HEAD_CHUNK = 1024  # with less, the head would spend its time starting kernels
_SPARE_MPS_BYTES = 1 << 30


def avoid_cudnn_attention() -> None:
    """Call it once in a process that runs a model. cuDNN would build a kernel for each new shape."""
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)


def allocator_environment() -> dict[str, str]:
    """For a process that shares this machine's NVIDIA card. The user's own setting wins.

    Tensors of ever new sizes leave gaps, which no other process can use. Expandable segments close them, but can
    crash under WSL2 (pytorch/pytorch#192330).
    """
    is_wsl = "microsoft" in platform.release().lower()
    if is_wsl or _ALLOCATOR in os.environ:
        return {}
    return {_ALLOCATOR: "expandable_segments:True"}


def malloc_environment() -> dict[str, str]:
    """For a process that runs a model on a CPU. Only Linux reads these, and the user's own settings win.

    Otherwise every pass gives its tensors' memory back to the system, and the next has to ask for each page again.
    """
    settings = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 1 << 30}
    return {name: os.environ.get(name, str(value)) for name, value in settings.items()}


def head_chunk(vocabulary: int, device: str) -> int:
    """How many of the vocabulary's tokens TRL's head scores at a time.

    TRL writes a shorter last chunk into a slice of its buffer, and on macOS 14 and 15 such a product comes out wrong
    (pytorch/pytorch#187255). So on a Mac, the chunk divides the vocabulary.
    """
    if device != "mps":
        return _TRLS_HEAD_CHUNK
    smaller = range(_TRLS_HEAD_CHUNK, _LEAST_HEAD_CHUNK - 1, -1)
    larger = range(_TRLS_HEAD_CHUNK + 1, vocabulary)
    return next((size for size in (*smaller, *larger) if vocabulary % size == 0), vocabulary)


def release_spare_memory(device: str) -> None:
    """Call it after each pass of a model. A Mac's allocator keeps a buffer for every shape that it has seen."""
    if device != "mps":
        return
    import torch

    spare = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
    if spare > _SPARE_MPS_BYTES:
        torch.mps.empty_cache()
