"""How a version's files reach the replicas: here by a shared folder, and in `courier` over HTTP."""

import asyncio
import errno
import shutil
from pathlib import Path

from .receiver import CONFIG
from .replica import Replica
from .versions import Latest, Version


class Delivery:
    """A version is packed once, carried before each try of a load, and released when it goes."""

    checksummed = False  # then a damaged file was damaged from the start

    async def pack(self, version: Version) -> None:
        """Keep the files as they are now. Raises OSError if they cannot be had."""

    async def carry(self, version: Version, replica: Replica) -> str:
        """The path for this replica to load. Raises Trouble or LoadError."""
        return version.path

    def release(self, version: Version) -> None: ...

    async def check(self, replica: Replica) -> None:
        """Raises Misconfigured if files cannot reach this replica."""

    async def sweep(self, replica: Replica) -> None:
        """Remove the files that the replica is done with."""

    async def close(self) -> None:
        """Remove what is left of the released versions."""


class SharedFolder(Delivery):
    """Replicas load from a copy beside the adapter's folder, at a path that is used only once.

    A mount goes on showing a path's old files for seconds after they are replaced, and a load of
    those succeeds. Nothing here can tell whether an earlier run used the path.
    """

    def __init__(self) -> None:
        self._copies: dict[Version, Path] = {}
        self._last_released: dict[Path, Path] = Latest()  # by the folder that holds it

    async def pack(self, version: Version) -> None:
        source = Path(version.path)
        names = [file.name for file in source.glob("adapter_*")]  # it may be a whole checkpoint
        if CONFIG not in names or len(names) < 2:
            return  # the replicas may see what this machine does not
        copy = source.with_name(f".{source.name[:100]}-{version.id}")
        try:
            copy.mkdir()
            for name in names:
                await asyncio.to_thread(shutil.copyfile, source / name, copy / name)
            self._copies[version] = copy
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES):  # or no trainer here writes there
                raise OSError(f"{source} cannot be copied to {copy}: {error}") from None
        finally:
            if version not in self._copies:  # it failed, or the load was cancelled
                shutil.rmtree(copy, ignore_errors=True)

    async def carry(self, version: Version, replica: Replica) -> str:
        return str(self._copies.get(version, version.path))

    def release(self, version: Version) -> None:
        """vLLM may read a version again, so its copy stays until its folder's next one goes."""
        if copy := self._copies.pop(version, None):
            if earlier := self._last_released.get(copy.parent):
                shutil.rmtree(earlier, ignore_errors=True)
            self._last_released[copy.parent] = copy

    async def close(self) -> None:
        for copy in self._last_released.values():
            shutil.rmtree(copy, ignore_errors=True)
