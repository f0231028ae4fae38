"""Keeps a replica from reading an overwritten folder.

A mount goes on showing a path's old files for seconds after they are replaced, and a load of those
succeeds. So an adapter whose path may have been used before is loaded from a copy, at a new path.
"""

import asyncio
import logging
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from .versions import _Latest

log = logging.getLogger(__name__)


class FreshPaths:
    """Chooses the path of each load, and deletes the copies that it made."""

    def __init__(self) -> None:
        self._used: dict[str, bool] = _Latest()
        self._earlier_runs: set[Path] = set()  # folders published in before this proxy began
        self._copies: set[str] = set()
        self._last_released: dict[Path, str] = _Latest()

    async def for_load(self, path: str, held: Iterable[str]) -> str:
        """`held` is the path of every adapter that the replicas list."""
        self._earlier_runs |= {Path(root).parent for root in held if root not in self._used}
        reused = path in self._used or Path(path).parent in self._earlier_runs
        self._used[path] = True
        if not (reused and Path(path, "adapter_config.json").is_file()):
            return path
        copy = f"{path.rstrip('/')}-{secrets.token_hex(4)}"
        try:
            # Only the adapter's own files: the folder may be a whole checkpoint.
            await asyncio.to_thread(shutil.copytree, path, copy, ignore=_not_adapter_files)
        except OSError as error:
            log.warning("A mount may serve the old files of %s, as copying failed: %s", path, error)
            return path
        self._used[copy] = True
        self._copies.add(copy)
        return copy

    def release(self, path: str) -> None:
        """A version is gone. vLLM may read it again, so its copy stays until the next one goes."""
        folder = Path(path).parent  # an evaluation's adapters, in their own, must not hasten that
        earlier = self._last_released.get(folder, "")
        self._last_released[folder] = path
        if earlier in self._copies:
            self._copies.remove(earlier)
            shutil.rmtree(earlier, ignore_errors=True)


def _not_adapter_files(_folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith("adapter_")]
