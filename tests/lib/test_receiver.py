"""The receiver, called as an ASGI server calls it."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock
from urllib.parse import urlencode

import pytest

from lorasync.sync import receiver
from lorasync.sync.receiver import CONFIG, FOLDER_ENV, LIMIT_ENV, ROUTE, SECRET_ENV, SECRET_HEADER, WEIGHTS, Receiver

TOTAL_ENV = "LORASYNC_RECEIVER_MAX_TOTAL_BYTES"
DATA = b"weights" + b"{}"
WHOLE = {"size": 9, "offset": 0, "weights": 7, "sha256": hashlib.sha256(DATA).hexdigest()}


class Client:
    def __init__(self):
        self.passed_on, self.bytes_read = [], 0
        self.receiver = Receiver(self._vllm)

    async def _vllm(self, scope, receive, send):
        self.passed_on.append(scope)

    async def call(self, method, path, chunks=(b"",), secret=b"secret", announced=None, **query):
        chunks, sent = list(chunks), []

        async def receive():
            self.bytes_read += len(chunks[0])
            return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

        async def send(message):
            sent.append(message)

        headers = {SECRET_HEADER.encode(): secret, b"content-length": announced and b"%d" % announced}
        scope = {"type": "http", "method": method, "path": ROUTE + path, "query_string": urlencode(query).encode()}
        await self.receiver(scope | {"headers": [h for h in headers.items() if h[1] is not None]}, receive, send)
        return sent[0]["status"], json.loads(sent[1]["body"])


@pytest.fixture
def client(tmp_path, monkeypatch):
    for name, value in {SECRET_ENV: "secret", FOLDER_ENV: str(tmp_path), LIMIT_ENV: "3000000"}.items():
        monkeypatch.setenv(name, value)
    return Client()


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


async def test_pieces_in_any_order_and_any_number_of_times_make_the_two_files(client):
    for offset in (6, 3, 6):
        assert await client.call("PUT", "/a", [DATA[offset : offset + 3]], size=9, offset=offset) == (200, {})
    first, again = [await client.call("PUT", "/a", [b"w", b"ei"], **WHOLE) for _ in range(2)]
    await client.call("PUT", "/a", [b"late"], size=9, offset=3)
    assert first == again and files(first[1]["path"]) == {WEIGHTS: b"weights", CONFIG: b"{}"}
    assert (await client.call("PUT", "/a", [DATA], **WHOLE | {"sha256": "other"}))[0] == 409
    assert await client.call("GET", "") == (200, {"held": ["a"]})
    assert [await client.call("DELETE", "", id="a") for _ in range(2)] == [(200, {"held": []})] * 2


@pytest.mark.parametrize("body", [b"weighs!{}", b"wei", b""])
async def test_what_fails_the_checksum_is_not_kept(client, tmp_path, body):
    status, reply = await client.call("PUT", "/a", [body], **WHOLE)
    assert status == 409 and "checksum" in reply["error"]["message"] and not files(tmp_path)


@pytest.mark.parametrize(
    ("configured", "offered"), [("secret", None), ("secret", b"secre\xff"), ("", b""), (" ", None)]
)
async def test_it_refuses_everything_without_the_secret(client, tmp_path, monkeypatch, configured, offered):
    monkeypatch.setenv(SECRET_ENV, configured)
    client = Client()
    for method, path in [("PUT", "/a"), ("GET", ""), ("DELETE", "")]:
        status, reply = await client.call(method, path, [DATA], secret=offered, **WHOLE)
        assert status == 403 and SECRET_ENV in reply["error"]["message"]
    assert not client.bytes_read and not files(tmp_path) and not client.passed_on


@pytest.mark.parametrize("name", ["..", "../outside", "a/b", "/a", ".", "a\n", "a\0", "é", "a" * 65])
async def test_an_id_is_never_a_path(client, tmp_path, name):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/mine").write_bytes(b"kept")
    assert (await client.call("PUT", f"/{name}", [DATA], **WHOLE))[0] == 400
    assert (await client.call("DELETE", "", id=name))[0] == 400
    assert files(tmp_path) == {"mine": b"kept"}


@pytest.mark.parametrize(
    ("announced", "query", "status"),
    [
        (9, {"size": 3_000_001, "offset": 0}, 413),
        (2**20 + 1, {"size": 3_000_000, "offset": 0}, 413),
        (9, {"size": 9, "offset": 1}, 413),
        (9, {"size": 9, "offset": 10}, 400),
        (9, {"size": 9, "offset": -1}, 400),
        (9, {"size": "9" * 5000, "offset": 0}, 400),
        (9, {"offset": 0}, 400),
    ],
)
async def test_too_much_is_refused_unread(client, tmp_path, announced, query, status):
    assert (await client.call("PUT", "/a", [DATA], announced=announced, **query))[0] == status
    assert not client.bytes_read and not files(tmp_path)


async def test_a_body_of_unknown_length_is_read_only_up_to_the_limit(client, tmp_path):
    assert (await client.call("PUT", "/a", [bytes(2**19)] * 5, size=3_000_000, offset=0))[0] == 413
    assert client.bytes_read == 3 * 2**19 and not files(tmp_path)


async def test_a_folder_that_cannot_be_written_is_named(client):
    client.receiver.store.folder.rmdir()
    client.receiver.store.folder.touch()
    status, reply = await client.call("PUT", "/a", [DATA], **WHOLE)
    assert status == 507 and str(client.receiver.store.folder) in reply["error"]["message"]


async def test_all_else_goes_to_vllm(client):
    scopes = [{"type": "lifespan"}, {"type": "http", "path": "/v1/completions"}]
    for scope in scopes:
        await client.receiver(scope, None, None)
    assert client.passed_on == scopes


def test_it_runs_alone_and_clears_up_after_a_killed_server_but_not_a_living_one(client, tmp_path):
    shutil.copy(receiver.__file__, tmp_path)
    (tmp_path / "mine").mkdir()

    def serve(ending):
        code = f"import os, receiver; receiver.Receiver(None).store.write('a', 0, b'x'); {ending}"
        subprocess.run([sys.executable, "-SEBc", code], cwd=tmp_path, env=os.environ, check=True)
        return {path for path in tmp_path.iterdir() if path.is_dir()}

    ours = {client.receiver.store.folder, tmp_path / "mine"}
    assert len(serve("os._exit(0)") - ours) == 1
    assert serve("") == ours


@pytest.mark.parametrize(("total", "fit"), [(None, 96), ("5_000_000", 5)])
@pytest.mark.parametrize("finished", [False, True])
async def test_all_uploads_together_have_a_limit(client, tmp_path, monkeypatch, total, fit, finished):
    if total:
        monkeypatch.setenv(TOTAL_ENV, total)
    client, piece = Client(), bytes(1_000_000)
    query = {"size": len(piece), "offset": 0}
    query |= {"weights": 7, "sha256": hashlib.sha256(piece).hexdigest()} if finished else {}
    answers = [await client.call("PUT", f"/{number}", [piece], **query) for number in range(fit + 2)]
    assert [status for status, _ in answers] == [200] * fit + [507] * 2
    assert TOTAL_ENV in answers[-1][1]["error"]["message"]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) == fit * len(piece)
    assert (await client.call("PUT", "/0", [piece], **query))[0] == 200  # a repeat takes no more room
    await client.call("DELETE", "", id="0")
    assert (await client.call("PUT", "/next", [piece], **query))[0] == 200
    shutil.rmtree(client.receiver.store.folder)


async def test_empty_uploads_count_too(client, monkeypatch):
    monkeypatch.setenv(TOTAL_ENV, "10000")
    client = Client()
    assert [(await client.call("PUT", f"/{name}", size=9, offset=0))[0] for name in "abc"] == [200, 200, 507]


@pytest.mark.parametrize("variable", [LIMIT_ENV, TOTAL_ENV])
@pytest.mark.parametrize("text", ["4GiB", "-1", "1e9"])
def test_a_limit_that_is_no_number_is_named(client, monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"{variable} must be a number of bytes.*{text}"):
        Client()


async def test_a_full_disk_is_named(client, monkeypatch):
    monkeypatch.setattr(Path, "touch", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    status, reply = await client.call("PUT", "/a", [DATA], **WHOLE)
    assert status == 507 and f"{client.receiver.store.folder}: [Errno 28] No space" in reply["error"]["message"]
