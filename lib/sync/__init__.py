"""Keeps every replica's adapters in step with the trainer's. Imports nothing from outside itself.

The invariant: a rollout for a live version goes only to a replica that acknowledged the latest load
of that name.
"""

from .alone import Sync
from .broadcast import Broadcast
from .checks import Expected, Misconfigured
from .install import LoadError
from .replica import Replica
from .versions import lora_rank_limit, slots_needed

__all__ = [
    "Broadcast",
    "Expected",
    "LoadError",
    "Misconfigured",
    "Replica",
    "Sync",
    "lora_rank_limit",
    "slots_needed",
]
