"""Direct delivery: carries parcels to one replica's receiver, and has them removed afterwards."""

import asyncio
import os
from collections.abc import Sized
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from .checks import Misconfigured
from .parcel import PIECE_BYTES, Parcel
from .receiver import ROUTE, SECRET_ENV, SECRET_HEADER
from .replica import CALL_TIMEOUT_S, Replica, Reply, Trouble

MIDDLEWARE = "receiver.Receiver"
RECEIVER_FILE = Path(__file__).with_name("receiver.py")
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
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError(f"{SECRET_ENV} holds a line break or a character that no header carries.")
    return secret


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
            raise Misconfigured(
                f"has no receiver. Start it with --middleware {MIDDLEWARE}, with a copy of {RECEIVER_FILE} "
                f"on its PYTHONPATH and {SECRET_ENV} set"
            )
        if reply.status == 403 and reply.error and SECRET_ENV in reply.error:
            raise Misconfigured(f"refuses deliveries: {reply.error}")
        self._note_held(reply)

    async def deliver(self, parcel: Parcel, name: str, arrived: set[int]) -> str:
        """One try, which sends the pieces that have not `arrived` and adds to those. Returns the path to load."""
        self._held[parcel.id] = name
        missing = (offset for offset in parcel.offsets[1:] if offset not in arrived)

        async def lane() -> None:
            for offset in missing:
                _answer(await self._put(parcel, offset))
                arrived.add(offset)

        lanes = min(len(parcel.offsets) - 1, max(1, PIECES_IN_FLIGHT // len(self._fleet)))
        for error in await asyncio.gather(*(lane() for _ in range(lanes)), return_exceptions=True):
            if error:
                raise error
        # The first piece goes last, with the checksum, so a small adapter takes a single request.
        reply = await self._put(parcel, 0, weights=parcel.weights_bytes, sha256=parcel.sha256)
        if reply.status == 409:
            arrived.clear()
        if path := _answer(reply).path:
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

    def _note_held(self, reply: Reply) -> set[str]:
        """This also finds what an earlier proxy left, and what a late piece brought back."""
        held = set(_answer(reply).held)
        self._held = dict.fromkeys(held) | self._held
        return held

    async def _put(self, parcel: Parcel, offset: int, **proof: object) -> Reply:
        query = urlencode({"size": parcel.size, "offset": offset, **proof})
        sharing_the_link = min(parcel.size * len(self._fleet), PIECES_IN_FLIGHT * PIECE_BYTES)
        timeout = CALL_TIMEOUT_S + sharing_the_link / SLOWEST_LINK
        reply = await self._call("PUT", f"{ROUTE}/{parcel.id}?{query}", parcel.piece(offset), timeout)
        if reply.status == 413 and reply.error:
            raise TooLarge(reply.error)
        return reply

    async def _call(self, method: str, path: str, piece: bytes | None = None, timeout: float = CALL_TIMEOUT_S) -> Reply:
        headers = {SECRET_HEADER: self._secret, "Content-Type": "application/octet-stream"}
        reply = await self._replica.call(method, path, piece, timeout, headers)
        if reply.status == 200:
            return reply
        return reply._replace(text=reply.text.replace(self._secret, "[secret]"))  # a gateway's page may quote it


def _answer(reply: Reply) -> _Answer:
    if reply.status != 200:
        raise Trouble(f"{ROUTE}: {reply}", reply.status)
    try:
        return msgspec.json.decode(reply.text, type=_Answer)
    except msgspec.DecodeError as error:
        raise Trouble(f"{ROUTE}: not the receiver's reply ({error})") from error
