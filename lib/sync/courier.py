"""Direct delivery: carries parcels to the replicas' receivers, and has them removed afterwards."""

import asyncio
import contextlib
import functools
import hashlib
import os
import tempfile
import time
import weakref
from collections.abc import Sized
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from .checks import Misconfigured, header_safe
from .delivery import Delivery
from .fleet import Fleet, all_of
from .install import LoadError
from .receiver import CONFIG, ROUTE, SECRET_ENV, SECRET_HEADER, WEIGHTS
from .replica import CALL_TIMEOUT_S, Replica, Reply, Trouble
from .versions import Version

MIDDLEWARE = "receiver.Receiver"
RECEIVER_FILE = Path(__file__).with_name("receiver.py")
PIECE_BYTES = 512 << 10
PIECES_IN_FLIGHT = 64  # shared out among the replicas, so that more of them take no more memory
SLOWEST_LINK = 500_000  # bytes a second
REMOVALS_AT_ONCE = 100
ORPHAN_AFTER_S = 3600.0  # until then, what another program left unloaded may be in use


class _Answer(msgspec.Struct):
    path: str = ""
    held: list[str] = []


def secret_for(transport: str) -> str | None:
    """The receivers' secret, from the environment. The bucket needs none."""
    if transport == "bucket":
        return None
    secret = os.environ.get(SECRET_ENV, "").strip()
    if not secret:
        raise ValueError(f"Direct delivery needs {SECRET_ENV}, set to the same secret here and on every replica.")
    return header_safe(secret, SECRET_ENV)


class Direct(Delivery):
    """Copies each version into a parcel, and has a courier for each replica."""

    checksummed = True

    def __init__(self, fleet: Fleet, secret: str) -> None:
        self._fleet, self._parcels = fleet, dict[str, Parcel]()
        self._courier = functools.cache(lambda replica: Courier(replica, secret, fleet.replicas))

    async def pack(self, version: Version) -> None:
        self._parcels[version.id] = await asyncio.to_thread(Parcel, version.id, version.path)

    async def carry(self, version: Version, replica: Replica) -> str:
        parcel, arrived = self._parcels[version.id], version.copies[replica].arrived
        return await self._courier(replica).deliver(parcel, version.name, arrived)

    def release(self, version: Version) -> None:
        self._parcels.pop(version.id).close()

    async def check(self, replica: Replica) -> None:
        await self._courier(replica).check()

    async def sweep(self, replica: Replica) -> None:
        await self._courier(replica).sweep(set(self._parcels))

    async def close(self) -> None:
        await all_of(map(self._last_sweep, self._fleet.info))

    async def _last_sweep(self, replica: Replica) -> None:
        with contextlib.suppress(Trouble):
            await replica.list_models()
            for _ in range(2):  # a file goes at the second sweep that finds it unused
                await self.sweep(replica)


class Parcel:
    """A copy of the weights and then the configuration, in a nameless file. Making one blocks.

    A replica may need a version long after its load, when the folder is gone or has other weights.
    """

    def __init__(self, version_id: str, folder: str) -> None:
        self.id = version_id  # never used again, so a late request cannot touch another version
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # Closing the raw file skips a flush, which a full disk would refuse again.
        self.close = weakref.finalize(self, self._file.raw.close)
        self._digest = hashlib.sha256()
        self.weights_bytes = self._append(Path(folder, WEIGHTS))
        self.size = self._append(Path(folder, CONFIG))
        self.sha256 = self._digest.hexdigest()
        self.offsets = range(0, self.size, PIECE_BYTES)

    def piece(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(PIECE_BYTES)

    def _append(self, path: Path) -> int:
        """Returns the size so far."""
        if not path.is_file():  # opening a pipe would never return
            raise FileNotFoundError(f"there is no file {path} on the proxy's machine")
        try:
            with path.open("rb") as source:
                while block := source.read(PIECE_BYTES):
                    self._digest.update(block)
                    self._file.write(block)
            self._file.flush()
        except OSError as error:
            raise OSError(f"{path} cannot be copied to {tempfile.gettempdir()} (TMPDIR): {error}") from None
        return self._file.tell()


class Courier:
    """The client of one receiver. `deliver` one parcel at a time, and `sweep` now and then."""

    def __init__(self, replica: Replica, secret: str, fleet: Sized) -> None:
        self._replica, self._fleet = replica, fleet
        self._headers = {SECRET_HEADER: secret, "Content-Type": "application/octet-stream"}
        replica.secrets.append(secret)
        self._held: dict[str, str] = {}  # our IDs on its disk, each with its version's name
        self._strangers: dict[str, float] = {}  # the other IDs, and when each was last in use
        self._leaving: dict[str, set[asyncio.Timeout]] = {}  # out of use, with their last rollouts

    async def check(self) -> None:
        """Raises Misconfigured unless the replica has a receiver that accepts our secret."""
        reply = await self._delete([])  # a gateway that blocks DELETE would let the disk fill
        if reply.no_such_route:
            needs = f"a copy of {RECEIVER_FILE} on its PYTHONPATH and {SECRET_ENV} set"
            raise Misconfigured(f"has no receiver. Start it with --middleware {MIDDLEWARE}, with {needs}")
        if reply.status == 403 and reply.error and SECRET_ENV in reply.error:
            raise Misconfigured(f"refuses deliveries: {reply}")
        self._note_held(reply)

    async def deliver(self, parcel: Parcel, name: str, arrived: set[int]) -> str:
        """One try at the pieces that have not `arrived`, which it adds to. Returns the path."""
        self._held[parcel.id] = name
        missing = (offset for offset in parcel.offsets[1:] if offset not in arrived)

        async def lane() -> None:
            for offset in missing:
                (await self._put(parcel, offset)).parsed(_Answer, ROUTE)
                arrived.add(offset)

        lanes = min(len(parcel.offsets) - 1, max(1, PIECES_IN_FLIGHT // len(self._fleet)))
        await all_of(lane() for _ in range(lanes))
        # The first piece goes last, with the checksum, so a small adapter takes a single request.
        reply = await self._put(parcel, 0, weights=parcel.weights_bytes, sha256=parcel.sha256)
        if reply.status == 409:
            arrived.clear()
        if path := reply.parsed(_Answer, ROUTE).path:
            return path
        raise Trouble(f"{ROUTE}: the reply names no path")

    async def sweep(self, live: set[str]) -> None:
        """Remove what vLLM can no longer want, given the live parcels' IDs.

        vLLM dies if a running request needs an evicted adapter whose files are gone. So files
        outlast their name's unload and the rollouts that were open then. They stay for one more
        sweep, in which an abort can take effect.
        """
        listed = {Path(root).name for root in self._replica.adapters.values()}
        rollouts, now = self._replica.rollouts, time.monotonic()
        self._strangers.update(dict.fromkeys(listed & self._strangers.keys(), now))
        unwanted = [adapter for adapter, used in self._strangers.items() if now - used > ORPHAN_AFTER_S]
        for adapter, name in self._held.items():
            if adapter in live or adapter in listed:
                self._leaving.pop(adapter, None)
            elif adapter not in self._leaving:
                self._leaving[adapter] = {rollout for rollout, model in rollouts.items() if model == name}
            elif self._leaving[adapter]:
                self._leaving[adapter].intersection_update(rollouts)
            else:
                unwanted.append(adapter)
        if batch := unwanted[:REMOVALS_AT_ONCE]:
            reply = await self._delete(batch)
            for adapter in set(batch) - self._note_held(reply):
                self._held.pop(adapter, None)
                self._leaving.pop(adapter, None)

    def _note_held(self, reply: Reply) -> set[str]:
        """This also finds what other programs left, and what a late piece brought back."""
        held = set(reply.parsed(_Answer, ROUTE).held)
        now = time.monotonic()
        self._strangers = {other: self._strangers.get(other, now) for other in held - self._held.keys()}
        return held

    async def _put(self, parcel: Parcel, offset: int, **proof: object) -> Reply:
        query = urlencode({"size": parcel.size, "offset": offset, **proof})
        sharing_the_link = min(parcel.size * len(self._fleet), PIECES_IN_FLIGHT * PIECE_BYTES)
        timeout = CALL_TIMEOUT_S + sharing_the_link / SLOWEST_LINK
        path = f"{ROUTE}/{parcel.id}?{query}"
        reply = await self._replica.call("PUT", path, parcel.piece(offset), timeout, self._headers)
        if reply.status == 413 and reply.error:
            raise LoadError(f"{self._replica} refused it: {reply}", permanent=True)
        return reply

    async def _delete(self, ids: list[str]) -> Reply:
        query = urlencode({"id": ids}, doseq=True)
        return await self._replica.call("DELETE", f"{ROUTE}?{query}", headers=self._headers)
