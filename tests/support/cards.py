"""GPUs for tests. `on_a_card/simulated_gpu.py` is the one that computes, in processes of its own."""

import os
from types import SimpleNamespace

from . import ROOT

# The device, the first part of its compute capability, and the GB that torch reports.
CARDS = {"T4": ("cuda", 7, 15.6), "A10G": ("cuda", 8, 23.7), "L4": ("cuda", 8, 23.7), "H100": ("cuda", 9, 85)}
CARDS |= {"H200": ("cuda", 9, 150), "B200": ("cuda", 10, 191), "Mac": ("mps", 0, 11.5)}


def python_path():
    """With this PYTHONPATH, a process's card is the one that SIMULATED_CARD names, or else its own, posing as a T4."""
    folders = [ROOT / "tests/support/on_a_card", ROOT / "tests", os.environ.get("PYTHONPATH")]
    return os.pathsep.join(map(str, filter(None, folders)))


def pose_as_t4():
    """Make a real card report a T4's generation and memory, so that the kit takes the T4's path on it."""
    import torch

    _, generation, gb = CARDS["T4"]
    real = torch.cuda.get_device_properties

    class Properties:
        major, minor, total_memory = generation, 5, int(gb * 1e9)

        def __getattr__(self, name):
            return getattr(real(0), name)

    torch.cuda.get_device_properties = lambda device=None: Properties()
    torch.backends.cuda.enable_flash_sdp(False)  # a T4 has no such kernel


def environment(card, log=None):
    """For a process and all that it starts. Each one that uses the card adds its command line to the file `log`."""
    variables = {"SIMULATED_CARD": card, "PYTHONPATH": python_path()}
    return variables | ({"SIMULATED_CARD_LOG": str(log)} if log else {})


def report(monkeypatch, card):
    """Make torch report this card, or none, in this process. That is enough for a plan and for a launcher."""
    import torch

    device, generation, gb = CARDS[card] if card else (None, 0, 0)
    properties = SimpleNamespace(name=card, major=generation, minor=5, total_memory=gb * 1e9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(device == "cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: device == "mps")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: properties.total_memory)
