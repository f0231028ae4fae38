"""Keeps a second TRL script off a proxy that is in use.

All scripts have the same names. A load's folder says whose it is, but nothing in a rollout does.
"""

import asyncio
import time
from pathlib import Path

from ..sync import LoadError, Sync

TRLS_FOLDER = ".vllm_lora"
QUIET_S = 60.0  # a script that has been silent for this long has ended


class Tenant:
    """The one script that the proxy serves."""

    def __init__(self, sync: Sync) -> None:
        self._sync = sync
        self._folder: Path | None = None
        self._loaded_at = 0.0

    async def admit(self, path: str) -> None:
        """Another script's load waits for ours to end, or raises LoadError if ours is heard."""
        folder, arrived = Path(path).parent, time.monotonic()
        if folder.name != TRLS_FOLDER:
            return
        while self._folder not in (None, folder) and time.monotonic() < self._heard_at() + QUIET_S:
            if self._heard_at() >= arrived:
                message = f"This proxy serves the script that writes {self._folder}. Start one for each script"
                self._sync.fleet.event("refused", warning=f"{message}: {path} is not loaded.")
                raise LoadError(f"{message}. They can share the replicas.", permanent=True)
            await asyncio.sleep(0.1)
        earlier = self._folder
        self._folder, self._loaded_at = folder, time.monotonic()
        if earlier not in (None, folder):
            live = self._sync.broadcast.live.values()
            theirs = [version.name for version in live if Path(version.path).parent == earlier]
            await self._sync.broadcast.retire(*theirs)

    def _heard_at(self) -> float:
        replicas = self._sync.fleet.replicas
        if any(replica.rollouts for replica in replicas):
            return time.monotonic()
        return max([self._loaded_at, *(replica.answered_at for replica in replicas)])
