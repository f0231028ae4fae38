"""Takes adapters over HTTP inside a vLLM server, so that it shares no folder with the trainer.

Copy this file alone; it needs only the standard library.

    LORASYNC_RECEIVER_SECRET=... PYTHONPATH=FOLDER vllm serve MODEL --middleware receiver.Receiver

An adapter is one run of bytes, weights and then configuration, so no file name comes from outside.

    PUT    /lorasync/adapters/ID?size=N&offset=N    one piece. Any order, any number of times
           ...&weights=N&sha256=HEX                 the piece sent last. Answers with vLLM's path
    GET    /lorasync/adapters                       the IDs that it holds
    DELETE /lorasync/adapters?id=ID&id=ID           removes those, and answers as GET does
"""

import asyncio
import atexit
import contextlib
import fcntl
import hashlib
import hmac
import json
import os
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

ROUTE = "/lorasync/adapters"
SECRET_HEADER = "x-lorasync-secret"
SECRET_ENV = "LORASYNC_RECEIVER_SECRET"
FOLDER_ENV = "LORASYNC_RECEIVER_DIR"
LIMIT_ENV = "LORASYNC_RECEIVER_MAX_BYTES"
_TOTAL_ENV = "LORASYNC_RECEIVER_MAX_TOTAL_BYTES"  # for all adapters, finished or not
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
MAX_PIECE_BYTES = 1 << 20
MAX_ADAPTER_BYTES = 2 << 30

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Query = dict[str, list[str]]


class Refusal(Exception):
    """A request that is answered with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Receiver:
    """ASGI middleware. It answers its own routes, and passes every other request on to vLLM.

    vLLM's `--api-key` does not cover these routes, so they need a secret of their own.
    """

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._secret = os.environ.get(SECRET_ENV, "").strip().encode()
        self._limit = _bytes_from(LIMIT_ENV, default=MAX_ADAPTER_BYTES)
        room = _bytes_from(_TOTAL_ENV, default=32 * max(self._limit, MAX_PIECE_BYTES))
        self.store = Store(Path(os.environ.get(FOLDER_ENV) or tempfile.gettempdir()), room)
        # One thread: no rollout waits for the disk, and no piece lands between checksum and rename.
        self._disk = ThreadPoolExecutor(1)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(ROUTE):
            return await self._app(scope, receive, send)
        try:
            status, reply = 200, await self._answer(scope, receive)
        except Refusal as refusal:
            status, reply = refusal.status, {"error": {"message": str(refusal)}}
        except OSError as error:
            status, reply = 507, {"error": {"message": f"The receiver cannot use {self.store.folder}: {error}"}}
        body = json.dumps(reply).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: Message, receive: Receive) -> Message:
        headers = dict(scope["headers"])
        if not self._secret:
            raise Refusal(403, f"The receiver was started without {SECRET_ENV}, so it refuses everything.")
        if not hmac.compare_digest(headers.get(SECRET_HEADER.encode(), b""), self._secret):
            raise Refusal(403, f"The secret is not the {SECRET_ENV} that the receiver was started with.")
        method, path = scope["method"], scope["path"]
        query = parse_qs(scope["query_string"].decode("latin-1"))
        if method == "PUT" and path.startswith(f"{ROUTE}/"):
            adapter = _checked_id(path.removeprefix(f"{ROUTE}/"))
            return await self._take(adapter, query, int(headers.get(b"content-length", 0)), receive)
        if method not in ("GET", "DELETE") or path != ROUTE:
            raise Refusal(405, "The receiver has no such route.")
        if method == "DELETE":
            for adapter in map(_checked_id, query.get("id", [])):
                await self._on_disk(self.store.remove, adapter)
        return {"held": await self._on_disk(self.store.held)}

    async def _take(self, adapter: str, query: Query, announced: int, receive: Receive) -> Message:
        size = _number(query, "size")
        if size > self._limit:
            raise Refusal(413, f"The adapter has {size} bytes, and {LIMIT_ENV} allows {self._limit}.")
        offset = _number(query, "offset", most=size)
        piece = await _read(receive, announced, room=min(MAX_PIECE_BYTES, size - offset))
        await self._on_disk(self.store.write, adapter, offset, piece)
        if "sha256" not in query:
            return {}
        weights = _number(query, "weights", most=size)
        path = await self._on_disk(self.store.finish, adapter, weights, query["sha256"][0])
        return {"path": path}

    async def _on_disk(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)


class Store:
    """This server's folder, with one for each adapter. Its two files appear only once proven."""

    def __init__(self, parent: Path, room: float = float("inf")) -> None:
        self.folder, self._room = _own_folder(parent.resolve()), room
        self._sizes: dict[str, int] = {}  # what each adapter takes so far: at least a disk block
        self._proven: dict[str, str] = {}  # each finished adapter's checksum

    def write(self, adapter: str, offset: int, piece: bytes) -> None:
        if self._is_finished(adapter):  # a repeat, and vLLM may be reading the files
            return
        size = max(self._sizes.get(adapter, 4096), offset + len(piece))
        sizes = self._sizes | {adapter: size}
        if sum(sizes.values()) > self._room:
            raise Refusal(507, f"The receiver is full: {_TOTAL_ENV} allows {self._room} bytes.")
        self._sizes = sizes
        partial = self.folder / adapter / "partial"
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        with partial.open("r+b") as file:
            file.seek(offset)
            file.write(piece)

    def finish(self, adapter: str, weights_bytes: int, sha256: str) -> str:
        folder = self.folder / adapter
        partial = folder / "partial"
        if self._is_finished(adapter):
            if self._proven[adapter] != sha256:
                raise Refusal(409, "Another adapter has this ID.")
            return str(folder)
        digest = hashlib.sha256()
        with partial.open("rb") as arrived:
            while block := arrived.read(MAX_PIECE_BYTES):
                digest.update(block)
        if digest.hexdigest() != sha256:
            self.remove(adapter)
            raise Refusal(409, "What arrived does not match the checksum. Send every piece again.")
        with partial.open("r+b") as file, (folder / CONFIG).open("wb") as config:
            file.seek(weights_bytes)
            shutil.copyfileobj(file, config)
            file.truncate(weights_bytes)
        partial.rename(folder / WEIGHTS)
        self._proven[adapter] = sha256
        return str(folder)

    def remove(self, adapter: str) -> None:
        self._proven.pop(adapter, None)
        self._sizes.pop(adapter, None)
        shutil.rmtree(self.folder / adapter, ignore_errors=True)

    def held(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*"))

    def _is_finished(self, adapter: str) -> bool:
        return adapter in self._proven and (self.folder / adapter / WEIGHTS).exists()


def _bytes_from(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.replace("_", "").isdecimal():
        raise ValueError(f"{variable} must be a number of bytes, such as {default}, not {text!r}.")
    return int(text)


def _own_folder(parent: Path) -> Path:
    """A new folder, locked while this process lives. Those of killed servers are removed."""
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob("lorasync-received-*"):
        with contextlib.suppress(OSError):  # its server is alive, or is another user's
            os.close(_lock(other))
            shutil.rmtree(other)
    made = Path(tempfile.mkdtemp(dir=parent))
    _lock(made)  # before it has the name that other servers look for
    folder = made.rename(parent / f"lorasync-received-{made.name}")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


async def _read(receive: Receive, announced: int, room: int) -> bytes:
    """Too long a body is refused unread or, if no length was announced, as soon as that shows."""
    body, more = bytearray(), True
    while max(announced, len(body)) <= room:
        if not more:
            return bytes(body)
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Refusal(400, "The piece was cut off.")
        body += message.get("body", b"")
        more = message.get("more_body", False)
    raise Refusal(413, f"A piece at this offset may have {room} bytes at most.")


def _checked_id(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise Refusal(400, "An ID is 1 to 64 letters, digits, hyphens and underscores.")
    return text


def _number(query: Query, key: str, most: int = 10**18) -> int:
    text = query.get(key, [""])[0]
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) > most:
        raise Refusal(400, f"{key} must be a number of bytes from 0 to {most}.")
    return int(text)
