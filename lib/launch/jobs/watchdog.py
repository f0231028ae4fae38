"""Stops a launch's Jobs as soon as they can no longer be of use, whether or not the user's machine is on.

It runs alone as a `cpu-basic` Job, on the standard library, so that no install can fail before it is watching.
"""

import argparse
import http.client
import json
import os
import time
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import Any

LAUNCH_LABEL, JOB_LABEL = "lorasync-launch", "lorasync-job"
ENDED = ("COMPLETED", "ERROR", "CANCELED", "DELETED")
READY = "The watchdog is watching."
POLLS_FOR_A_LAUNCH = 18  # how long the launcher has to submit the other Jobs


def call(method: str, path: str) -> Any:
    url = os.environ.get("HF_ENDPOINT", "https://huggingface.co") + "/api/jobs/" + path
    request = urllib.request.Request(url, method=method, headers={"Authorization": f"Bearer {os.environ['HF_TOKEN']}"})
    with urllib.request.urlopen(request, timeout=30) as reply:
        return json.load(reply) if method == "GET" else None


def reason_to_stop(stages: Mapping[str, str], seconds: float, limits: argparse.Namespace) -> str | None:
    """`stages` has every Job of the launch but the watchdog, and `seconds` counts from the watchdog's start."""
    replicas = [stage for name, stage in stages.items() if name.startswith("replica")]
    if stages.get("trainer") in ENDED:
        return f"the trainer has ended ({stages['trainer']})"
    if "trainer" not in stages:
        return "the launch was never finished" if seconds > POLLS_FOR_A_LAUNCH * limits.poll_s else None
    if replicas and all(stage in ENDED for stage in replicas):
        return "no replica is left"
    if seconds > limits.scheduling_timeout_s and (queued := [n for n, s in stages.items() if s == "SCHEDULING"]):
        return f"{', '.join(queued)} found no hardware in {limits.scheduling_timeout_s:g} s"
    return "the spending cap is reached" if seconds > limits.timeout_s else None


def watch(args: argparse.Namespace) -> None:
    query = urllib.parse.urlencode({"label": f"{LAUNCH_LABEL}={args.launch}"})
    started, reason, ready, quiet_polls = time.monotonic(), None, False, 0
    known: dict[str, dict[str, Any]] = {}  # kept between polls: one listing that misses a Job is no news
    while quiet_polls < 2:
        try:
            for job in call("GET", f"{args.namespace}?{query}"):
                labels = job.get("labels") or {}
                # Checked again here, because the token could cancel any Job of its owner's.
                if labels.get(LAUNCH_LABEL) == args.launch and labels.get(JOB_LABEL) != "watchdog":
                    known[labels[JOB_LABEL]] = job
        except (OSError, ValueError, http.client.HTTPException) as error:
            if not ready and getattr(error, "code", None) in (401, 403):
                raise SystemExit(f"The token cannot list Jobs: {error}") from None
            print(f"Listing the Jobs failed, and will be tried again: {error}")
        else:
            if not ready:
                ready = True
                print(READY)
            stages = {name: job["status"]["stage"] for name, job in known.items()}
            if not reason and (reason := reason_to_stop(stages, time.monotonic() - started, args)):
                print(f"Stopping the run: {reason}.")
            if reason:
                active = [job for name, job in known.items() if stages[name] not in ENDED]
                quiet_polls = 0 if active else quiet_polls + 1
                for job in active:
                    _cancel(args.namespace, job)
        time.sleep(args.poll_s)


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
