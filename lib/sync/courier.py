"""Direct delivery: carries parcels to the replicas' receivers, and has them removed afterwards."""

import asyncio
import functools
import hashlib
import os
import secrets
import tempfile
import weakref
from collections.abc import Iterable, Sized
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from ._options import Delivery
from .checks import Misconfigured, _header_safe
from .fleet import Fleet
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


class TooLarge(Exception):
    """The receiver will never take this adapter."""


class _Answer(msgspec.Struct):
    path: str = ""
    held: list[str] = []


def secret_for(transport: str) -> str | None:
    """The receivers' secret, from the environment. The bucket needs none."""
    if transport not in ("bucket", "direct"):
        raise ValueError(f"transport must be bucket or direct, not {transport!r}.")
    if transport == "bucket":
        return None
    secret = os.environ.get(SECRET_ENV, "").strip()
    if not secret:
        raise ValueError(f"Direct delivery needs {SECRET_ENV}, set to the same secret here and on every replica.")
    return _header_safe(secret, SECRET_ENV)


class _Direct(Delivery):
    """Copies each version into a parcel, and has a courier for each replica."""

    def __init__(self, fleet: Fleet, secret: str) -> None:
        self._courier_to = functools.cache(lambda replica: Courier(replica, secret, fleet.replicas))

    async def pack(self, name: str, path: str, serial: int) -> Version:
        return Version(name, path, serial, parcel=await asyncio.to_thread(Parcel, path))

    def release(self, version: Version) -> None:
        version.parcel.close()

    def courier(self, replica: Replica) -> "Courier":
        return self._courier_to(replica)

    async def check(self, replica: Replica) -> None:
        await self.courier(replica).check()

    async def sweep(self, replica: Replica, live: Iterable[Version]) -> None:
        await self.courier(replica).sweep({version.parcel.id for version in live})


class Parcel:
    """A copy of the weights and then the configuration, in a file without a name. Making one blocks.

    A replica may need a version long after its load, by when the folder may be gone or hold other weights.
    """

    def __init__(self, folder: str) -> None:
        self.id = secrets.token_hex(8)  # never used again, so a late request cannot touch another version
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.raw.close)  # with no flush, which a full disk would refuse again
        self._digest = hashlib.sha256()
        self.weights_bytes = self._append(Path(folder, WEIGHTS))
        self.size = self._append(Path(folder, CONFIG))
        self.sha256 = self._digest.hexdigest()

    @property
    def offsets(self) -> range:
        return range(0, self.size, PIECE_BYTES)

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
    """The client of one receiver. Call `deliver` for one parcel at a time, and `sweep` now and then."""

    def __init__(self, replica: Replica, secret: str, fleet: Sized) -> None:
        self._replica, self._secret, self._fleet = replica, secret, fleet
        self._held: dict[str, str | None] = {}  # the IDs on its disk, each with the name it was loaded as
        self._leaving: dict[str, set[asyncio.Timeout]] = {}  # those that are out of use, and their last rollouts

    async def check(self) -> None:
        """Raises Misconfigured unless the replica has a receiver that accepts our secret."""
        reply = await self._call("DELETE", ROUTE)  # of nothing. A gateway that blocks it would let the disk fill
        if reply.no_such_route:
            needs = f"a copy of {RECEIVER_FILE} on its PYTHONPATH and {SECRET_ENV} set"
            raise Misconfigured(f"has no receiver. Start it with --middleware {MIDDLEWARE}, with {needs}")
        if reply.status == 403 and reply.error and SECRET_ENV in reply.error:
            raise Misconfigured(f"refuses deliveries: {reply}")
        self._note_held(reply)

    async def deliver(self, parcel: Parcel, name: str, arrived: set[int]) -> str:
        """One try, which sends the pieces that have not `arrived` and adds to those. Returns the path to load."""
        self._held[parcel.id] = name
        missing = (offset for offset in parcel.offsets[1:] if offset not in arrived)

        async def lane() -> None:
            for offset in missing:
                (await self._put(parcel, offset))._parsed(_Answer, ROUTE)
                arrived.add(offset)

        lanes = min(len(parcel.offsets) - 1, max(1, PIECES_IN_FLIGHT // len(self._fleet)))
        for error in await asyncio.gather(*(lane() for _ in range(lanes)), return_exceptions=True):
            if error:
                raise error
        # The first piece goes last, with the checksum, so a small adapter takes a single request.
        reply = await self._put(parcel, 0, weights=parcel.weights_bytes, sha256=parcel.sha256)
        if reply.status == 409:
            arrived.clear()
        if path := reply._parsed(_Answer, ROUTE).path:
            return path
        raise Trouble(f"{ROUTE}: the reply names no path")

    async def sweep(self, live: set[str]) -> None:
        """Remove what vLLM can no longer want, given the live parcels' IDs.

        vLLM dies if a running request needs an evicted adapter whose files are gone. So files outlast their name's
        unload and the rollouts that were open then, and stay for one more sweep, in which an abort can take effect.
        """
        listed = {Path(root).name: name for name, root in self._replica.adapters.items()}
        rollouts = self._replica.rollouts
        unwanted = []
        for adapter, name in self._held.items():
            if adapter in live or adapter in listed:
                self._held[adapter] = listed.get(adapter, name)
                self._leaving.pop(adapter, None)
            elif adapter not in self._leaving:
                self._leaving[adapter] = {rollout for rollout, model in rollouts.items() if model == name}
            elif self._leaving[adapter]:
                self._leaving[adapter].intersection_update(rollouts)
            else:
                unwanted.append(adapter)
        if batch := unwanted[:REMOVALS_AT_ONCE]:
            reply = await self._call("DELETE", f"{ROUTE}?{urlencode({'id': batch}, doseq=True)}")
            for adapter in set(batch) - self._note_held(reply):
                del self._held[adapter], self._leaving[adapter]

    async def _carry(self, version: Version) -> str:
        if not version.parcel:
            return version.path
        try:
            return await self.deliver(version.parcel, version.name, version.copies[self._replica].arrived)
        except TooLarge as error:
            raise LoadError(f"{self._replica} refused it: {error}", permanent=True) from None

    def _note_held(self, reply: Reply) -> set[str]:
        """This also finds what an earlier proxy left, and what a late piece brought back."""
        held = set(reply._parsed(_Answer, ROUTE).held)
        self._held = dict.fromkeys(held) | self._held
        return held

    async def _put(self, parcel: Parcel, offset: int, **proof: object) -> Reply:
        query = urlencode({"size": parcel.size, "offset": offset, **proof})
        sharing_the_link = min(parcel.size * len(self._fleet), PIECES_IN_FLIGHT * PIECE_BYTES)
        timeout = CALL_TIMEOUT_S + sharing_the_link / SLOWEST_LINK
        reply = await self._call("PUT", f"{ROUTE}/{parcel.id}?{query}", parcel.piece(offset), timeout)
        if reply.status == 413 and reply.error:
            raise TooLarge(str(reply))
        return reply

    async def _call(self, method: str, path: str, piece: bytes | None = None, timeout: float = CALL_TIMEOUT_S) -> Reply:
        headers = {SECRET_HEADER: self._secret, "Content-Type": "application/octet-stream"}
        reply = await self._replica.call(method, path, piece, timeout, headers)
        return reply._hiding(self._secret)
