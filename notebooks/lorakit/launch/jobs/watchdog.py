"""Stops a launch's Jobs as soon as they can no longer be of use, whether or not the user's machine is on.

It runs alone as a `cpu-basic` Job, on the standard library, so that no install can fail before it is watching.
"""

import argparse
import http.client
import json
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Collection, Mapping
from typing import Any

LAUNCH_LABEL, JOB_LABEL = "lorasync-launch", "lorasync-job"
ENDED = ("COMPLETED", "ERROR", "CANCELED", "DELETED")
READY = "The watchdog is watching."
RATE_WINDOW_S = 300  # the Hub counts calls in windows of this length
POLLS_FOR_A_LAUNCH = 18  # how long the launcher has to submit the other Jobs


def call(method: str, path: str) -> Any:
    url = os.environ.get("HF_ENDPOINT", "https://huggingface.co") + "/api/jobs/" + path
    request = urllib.request.Request(url, method=method, headers={"Authorization": f"Bearer {os.environ['HF_TOKEN']}"})
    with urllib.request.urlopen(request, timeout=30) as reply:
        return json.load(reply) if method == "GET" else None


def reason_to_stop(
    stages: Mapping[str, str],
    seconds: float,
    limits: argparse.Namespace,
    stuck: Collection[str],
    unbilled_s: float = 0,
) -> str | None:
    """Why the whole launch should end, if it should.

    `stages` has every Job of the launch but the watchdog, and `seconds` counts from the watchdog's start.
    For `unbilled_s` of those, no Job was running.
    `stuck` names the Jobs that have been queued for too long.
    """
    if stages.get("trainer") in ENDED:
        return f"the trainer has ended ({stages['trainer']})"
    if "trainer" not in stages:
        return "the launch was never finished" if seconds > POLLS_FOR_A_LAUNCH * limits.poll_s else None
    replicas = [name for name in stages if name.startswith("replica")]
    left = [name for name in replicas if stages[name] not in ENDED]
    if replicas and not left:
        return "no replica is left"
    if "trainer" in stuck or (left and all(name in stuck for name in left)):
        return f"{', '.join(sorted(stuck))} found no hardware in {limits.scheduling_timeout_s:g} s"
    return "the spending cap is reached" if seconds - unbilled_s > limits.timeout_s else None


def watch(args: argparse.Namespace) -> None:
    started = now = time.monotonic()
    reason, quiet_polls, unbilled_s = None, 0, 0.0
    known: dict[str, dict[str, Any]] = {}  # kept between polls: one listing that misses a Job is no news
    queued_since: dict[str, float] = {}
    _list(args, first=True)
    print(READY)
    while quiet_polls < 2:
        time.sleep(args.poll_s)
        known |= _list(args)
        stages = {name: job["status"]["stage"] for name, job in known.items()}
        before, now = now, time.monotonic()
        if "RUNNING" not in stages.values():
            unbilled_s += now - before
        # A Job that goes back to the queue gets the whole allowance again.
        queued_since = {name: queued_since.get(name, now) for name in stages if stages[name] == "SCHEDULING"}
        stuck = [name for name, since in queued_since.items() if now - since > args.scheduling_timeout_s]
        if not reason and (reason := reason_to_stop(stages, now - started, args, stuck, unbilled_s)):
            print(f"Stopping the run: {reason}.")
        if reason:
            unwanted = [name for name in stages if stages[name] not in ENDED]
            quiet_polls = 0 if unwanted else quiet_polls + 1
        elif unwanted := stuck:
            print(f"Stopping only {', '.join(stuck)}, which found no hardware in {args.scheduling_timeout_s:g} s.")
        for name in unwanted:
            _cancel(args.namespace, known[name])


def _list(args: argparse.Namespace, first: bool = False) -> dict[str, dict[str, Any]]:
    """The launch's other Jobs by name, however long it takes the Hub to answer."""
    query = urllib.parse.urlencode({"label": f"{LAUNCH_LABEL}={args.launch}"})
    while True:
        try:
            listed = call("GET", f"{args.namespace}?{query}")
            break
        except (OSError, ValueError, http.client.HTTPException) as error:
            if first and getattr(error, "code", None) in (401, 403):
                raise SystemExit(f"The token cannot list Jobs: {error}") from None
            print(f"Listing the Jobs failed, and will be tried again: {error}")
            time.sleep(max(args.poll_s, _rate_limit_s(error)))
    # Checked again here, because the token could cancel any Job of its owner's.
    ours = [job for job in listed if (job.get("labels") or {}).get(LAUNCH_LABEL) == args.launch]
    return {job["labels"][JOB_LABEL]: job for job in ours if job["labels"][JOB_LABEL] != "watchdog"}


def _rate_limit_s(error: Exception) -> int:
    """What a 429 asks for, as in `RateLimit: "api";r=0;t=55`."""
    if not isinstance(error, urllib.error.HTTPError) or error.code != 429:
        return 0
    reset = re.search(r"\bt\s*=\s*(\d+)", error.headers.get("RateLimit", ""))
    return min(int(reset[1]), RATE_WINDOW_S) if reset else 0


def _cancel(namespace: str, job: dict[str, Any]) -> None:
    try:
        call("POST", f"{namespace}/{job['id']}/cancel")
    except (OSError, http.client.HTTPException) as error:
        print(f"Cancelling {job['id']} failed, and will be tried again: {error}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--namespace", "--launch"):
        parser.add_argument(flag, required=True)
    for flag in ("--poll-s", "--scheduling-timeout-s", "--timeout-s"):
        parser.add_argument(flag, type=float, required=True)
    watch(parser.parse_args())
