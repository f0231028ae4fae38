"""The two small Jobs of `lorasync doctor`: a reader that stands where a replica will, and a writer for the trainer.

Runs alone, on the standard library and the shipped receiver.
"""

import argparse
import asyncio
import contextlib
import hashlib
import http.client
import http.server
import json
import os
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

RESULT = "RESULT "
PAYLOAD = b"x" * 4_600_000  # as large as the published adapter
PIECE_BYTES = 512 << 10  # as the proxy sends it


def read(folder: Path, host: str, port: int) -> None:
    from receiver import Receiver

    receiver = Receiver(app=None)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            try:
                seen = self.path == "/health" or (folder / "published/weights").read_bytes() == PAYLOAD
            except OSError:
                seen = False
            self.answer(200 if seen else 404)

        def do_POST(self) -> None:
            time.sleep(float(self.path.removeprefix("/hold/")))  # as vLLM is silent until a reply is whole
            self.answer(200)

        def do_PUT(self) -> None:
            async def receive() -> dict[str, Any]:
                return {"type": "http.request", "body": self.rfile.read(int(self.headers["Content-Length"]))}

            async def send(message: dict[str, Any]) -> None:
                if "status" in message:
                    self.answer(message["status"])

            path, _, query = self.path.partition("?")
            headers = [(name.lower().encode(), value.encode()) for name, value in self.headers.items()]
            scope = {"type": "http", "method": "PUT", "path": path, "query_string": query.encode(), "headers": headers}
            asyncio.run(receiver(scope, receive, send))

        def answer(self, code: int) -> None:
            self.send_response(code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    http.server.ThreadingHTTPServer.request_queue_size = 64  # the pieces come all at once
    http.server.ThreadingHTTPServer((host, port), Handler).serve_forever()


def status(url: str, method: str = "GET", token: bool = True, timeout_s: float = 20) -> int:
    """0 if there was no reply."""
    headers = {"Authorization": f"Bearer {os.environ['HF_TOKEN']}"} if token else {}
    return status_of(urllib.request.Request(url, method=method, headers=headers), timeout_s)


def status_of(request: urllib.request.Request, timeout_s: float) -> int:
    with contextlib.suppress(OSError, http.client.HTTPException):
        try:
            return urllib.request.urlopen(request, timeout=timeout_s).status
        except urllib.error.HTTPError as error:
            return error.code
    return 0


def seconds_until_ok(url: str, timeout_s: float) -> float | None:
    started = time.monotonic()
    while status(url) != 200:
        if time.monotonic() - started > timeout_s:
            return None
        time.sleep(0.25)
    return round(time.monotonic() - started, 1)


def deliver(reader: str) -> dict[str, Any]:
    """Send the payload as the proxy would: the pieces side by side, and last the first one with the checksum."""
    from receiver import ROUTE, SECRET_ENV, SECRET_HEADER

    headers = {"Authorization": f"Bearer {os.environ['HF_TOKEN']}", SECRET_HEADER: os.environ[SECRET_ENV]}

    def put(offset: int, proof: str = "") -> int:
        url = f"{reader}{ROUTE}/probe?size={len(PAYLOAD)}&offset={offset}{proof}"
        return status_of(urllib.request.Request(url, PAYLOAD[offset : offset + PIECE_BYTES], headers, method="PUT"), 20)

    started = time.monotonic()
    with ThreadPoolExecutor(8) as lanes:
        statuses = list(lanes.map(put, range(PIECE_BYTES, len(PAYLOAD), PIECE_BYTES)))
    statuses.append(put(0, f"&weights={len(PAYLOAD)}&sha256={hashlib.sha256(PAYLOAD).hexdigest()}"))
    failures = [f"A piece got {f'status {code}' if code else 'no reply'}" for code in statuses if code != 200]
    return {"direct_s": round(time.monotonic() - started, 2), "direct_error": failures[0] if failures else None}


def trouble_changing_a_file(folder: Path) -> dict[str, str | None]:
    """A mount allows this only in some of its modes, and which one Jobs use is not documented."""
    file, staged = folder / "record", folder / ".record.tmp"
    try:
        file.write_text("old\n")
        staged.write_text("new\n")
        staged.replace(file)
    except OSError as error:
        return {"replace_error": str(error)}
    return {"replace_error": None}


def write(folder: Path, reader: str, reader_job: str, hold_s: float = 0) -> None:
    reached = seconds_until_ok(f"{reader}/health", 120) is not None
    result: dict[str, object] = {"reached": reached, "without_token": status(f"{reader}/health", token=False)}
    (folder / ".staged").mkdir(parents=True)
    (folder / ".staged/weights").write_bytes(PAYLOAD)
    (folder / ".staged").rename(folder / "published")
    result["delay_s"] = seconds_until_ok(f"{reader}/adapter", 90) if reached else None
    result |= trouble_changing_a_file(folder) | deliver(reader)
    started = time.monotonic()
    result["held_status"] = status(f"{reader}/hold/{hold_s}", "POST", timeout_s=hold_s + 60)
    result |= {"hold_s": hold_s, "held_s": round(time.monotonic() - started, 1)}
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    result["cancel"] = status(f"{hub}/api/jobs/{reader_job}/cancel", "POST")  # as the watchdog will
    print(RESULT + json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    parser.add_argument("--reader", help="the reader's URL; without it, be the reader")
    parser.add_argument("--reader-job", metavar="NAMESPACE/ID")
    parser.add_argument("--hold-s", type=float, default=0, help="how long one request stays silent")
    args = parser.parse_args()
    if args.reader:
        write(args.folder, args.reader, args.reader_job, args.hold_s)
    else:
        read(args.folder, args.host, args.port)
