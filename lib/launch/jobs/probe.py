"""The two small Jobs of `lorasync doctor`: a reader that stands where a replica will, and a writer for the trainer.

Runs alone, on the standard library.
"""

import argparse
import contextlib
import http.client
import http.server
import json
import os
import time
import urllib.error
import urllib.request
from pathlib import Path

RESULT = "RESULT "
PAYLOAD = b"x" * 4_600_000  # as large as the published adapter


def read(folder: Path, host: str, port: int) -> None:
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

        def answer(self, code: int) -> None:
            self.send_response(code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    http.server.ThreadingHTTPServer((host, port), Handler).serve_forever()


def status(url: str, method: str = "GET", token: bool = True, timeout_s: float = 20) -> int:
    """0 if there was no reply."""
    headers = {"Authorization": f"Bearer {os.environ['HF_TOKEN']}"} if token else {}
    request = urllib.request.Request(url, method=method, headers=headers)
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


def trouble_changing_a_file(folder: Path) -> dict[str, str | None]:
    """A mount allows these only in some of its modes, and which one Jobs use is not documented."""
    file, staged = folder / "record", folder / ".record.tmp"
    trouble: dict[str, str | None] = {"replace_error": None, "append_error": None}
    try:
        file.write_text("old\n")
        staged.write_text("new\n")
        staged.replace(file)
    except OSError as error:
        trouble["replace_error"] = str(error)
    try:
        with file.open("a") as lines:
            lines.write("more\n")
    except OSError as error:
        trouble["append_error"] = str(error)
    return trouble


def write(folder: Path, reader: str, reader_job: str, hold_s: float = 0) -> None:
    reached = seconds_until_ok(f"{reader}/health", 120) is not None
    result: dict[str, object] = {"reached": reached, "without_token": status(f"{reader}/health", token=False)}
    (folder / ".staged").mkdir(parents=True)
    (folder / ".staged/weights").write_bytes(PAYLOAD)
    (folder / ".staged").rename(folder / "published")
    result["delay_s"] = seconds_until_ok(f"{reader}/adapter", 90) if reached else None
    result |= trouble_changing_a_file(folder)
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
