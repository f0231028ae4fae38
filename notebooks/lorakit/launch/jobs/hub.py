"""The Jobs API through `huggingface_hub`, with what the client leaves out: timeouts, retries and no double starts."""

import contextlib
import functools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx2
from huggingface_hub import HfApi, JobInfo, Volume, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from lorasync.sync.receiver import SECRET_ENV

from ...errors import InputError, RunError, quoted
from .specs import MOUNT, JobSpec
from .watchdog import ENDED, JOB_LABEL, LAUNCH_LABEL, RATE_WINDOW_S

T = TypeVar("T")

CALL_TIMEOUT_S = 30.0
TRIES = 6


class HubError(RunError):
    """A call to the Hub failed. `status` is None if there was no reply, and `wait_s` is what a 429 asked for."""

    def __init__(self, message: str, status: int | None = None, wait_s: float = 0) -> None:
        super().__init__(message)
        self.status, self.wait_s = status, wait_s

    @property
    def unclear(self) -> bool:
        """The Hub may or may not have done what was asked."""
        return self.status is None or self.status == 408 or self.status >= 500

    @property
    def may_pass(self) -> bool:
        return self.unclear or self.status == 429


def name_of(job: JobInfo) -> str:
    return (job.labels or {}).get(JOB_LABEL, job.id)


def url_of(job: JobInfo) -> str | None:
    """A running Job's address. A queued one may already show an address that leads nowhere."""
    return job.status.expose_urls[0] if job.status.stage == "RUNNING" and job.status.expose_urls else None


def active(jobs: Iterable[JobInfo]) -> list[JobInfo]:
    return [job for job in jobs if job.status.stage not in ENDED]


def oldest_first(jobs: Iterable[JobInfo]) -> list[JobInfo]:
    return sorted(jobs, key=lambda job: job.created_at.timestamp() if job.created_at else 0)


def obituary(job: JobInfo, log: list[str]) -> str:
    state = f"{job.status.stage} ({job.status.message or 'no message'})"
    return quoted(f"The {name_of(job)} Job is {state}: {job.url}", log)


class Hub:
    """One namespace's Jobs. Every failure of a call is a `HubError`, with no token in it."""

    def __init__(self, namespace: str = "", poll_s: float = 10.0) -> None:
        if not (token := get_token()):
            raise InputError("Hugging Face Jobs need a login: run `hf auth login`, or set HF_TOKEN.")
        self._token, self.api, self.poll_s = token, HfApi(token=token), poll_s
        self._receiver_secret = secrets.token_urlsafe()  # shared by the Jobs that this object submits
        self._secrets: set[str] = set()  # that were sent, and that a reply may quote
        try:
            self.user = self.retried(self.api.whoami) if not namespace else {}
        except HubError as error:
            if error.status == 401:
                raise InputError("Hugging Face does not accept the token. Run `hf auth login` again.") from None
            raise
        self.namespace: str = namespace or self.user["name"]

    def once(self, call: Callable[[], T], timeout_s: float | None = CALL_TIMEOUT_S) -> T:
        """The client waits for ever, so the call runs on a thread that can be left behind."""
        result: Future[T] = Future()

        def work() -> None:
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            return result.result(timeout_s)
        except (httpx2.HTTPError, OSError, ValueError, RuntimeError) as error:  # Xet raises the last
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> HubError:
        message = (str(error) or "The Hub did not answer.").replace(self._token, "[token]")
        for secret in self._secrets:
            message = message.replace(secret, "[secret]")
        if not isinstance(error, HfHubHTTPError):
            return HubError(message)
        status = error.response.status_code
        limit = parse_ratelimit_headers(error.response.headers) if status == 429 else None
        wait_s = min(limit.reset_in_seconds, RATE_WINDOW_S) + 1 if limit else 0
        return HubError(message, status, wait_s)

    def retried(self, call: Callable[[], T], timeout_s: float | None = CALL_TIMEOUT_S, repeatable: bool = True) -> T:
        """A call that is not safe to repeat is sent again only after a 429, which says that nothing was done."""
        for attempt in range(1, TRIES):
            try:
                return self.once(call, timeout_s)
            except HubError as error:
                if not error.may_pass or (error.unclear and not repeatable):
                    raise
                time.sleep(error.wait_s or self.poll_s * attempt / 10)
        return self.once(call, timeout_s)

    @functools.cached_property
    def _hardware(self) -> list[Any]:
        return self.retried(self.api.list_jobs_hardware)

    def prices(self) -> dict[str, float]:
        by_the_minute = [flavor for flavor in self._hardware if flavor.unit_label == "minute"]
        return {flavor.name: round(flavor.unit_cost_micro_usd * 60 / 1e6, 2) for flavor in by_the_minute}

    def availability(self) -> dict[str, str | None]:
        return {flavor.name: flavor.availability for flavor in self._hardware}

    def jobs(self, labels: Mapping[str, str]) -> list[JobInfo]:
        found = self.retried(lambda: list(self.api.list_jobs(labels=dict(labels), namespace=self.namespace)))
        return [job for job in found if labels.items() <= (job.labels or {}).items()]  # these may get cancelled

    def inspect(self, job: JobInfo) -> JobInfo:
        return self.retried(lambda: self.api.inspect_job(job_id=job.id, namespace=self.namespace))

    def log_so_far(self, job: JobInfo) -> list[str]:
        return self.retried(lambda: list(self.api.fetch_job_logs(job_id=job.id, namespace=self.namespace)))

    def stream_log(self, job: JobInfo, say: Callable[[str], object], give_up: threading.Event) -> None:
        shown = 0
        while not give_up.is_set():
            with contextlib.suppress(httpx2.HTTPError, OSError):
                stream = self.api.fetch_job_logs(job_id=job.id, namespace=self.namespace, follow=True)
                for number, line in enumerate(stream):
                    if number == shown:  # a new stream starts from the top
                        shown += 1
                        say(line)
                return
            give_up.wait(self.poll_s)

    def submit(self, spec: JobSpec) -> JobInfo:
        """Starts the Job at most once. The API has no idempotency key, so an unclear reply is settled by its labels."""
        hidden = {"HF_TOKEN": self._token} if spec.needs_token else {}
        hidden |= {SECRET_ENV: self._receiver_secret} if spec.needs_receiver_secret else {}
        hidden |= {name: os.environ[name] for name in spec.own_secrets}
        self._secrets |= set(hidden.values())
        mount = Volume(type="bucket", source=spec.bucket, mount_path=MOUNT, read_only=not spec.writes)
        run_job = functools.partial(
            self.api.run_job,
            image=spec.image,
            command=spec.command,
            flavor=spec.flavor,
            env=spec.env,
            labels=spec.labels,
            secrets=hidden or None,
            timeout=spec.timeout_s,
            scheduling_timeout=spec.scheduling_timeout_s,
            volumes=[mount],
            expose=spec.expose or None,
            namespace=self.namespace,
        )
        try:
            return self.retried(run_job, repeatable=False)
        except HubError as error:
            if not error.unclear:
                raise HubError(f"The Hub refused the {spec.name} Job: {error}", error.status) from None
            for _ in range(TRIES):
                if found := self.jobs({label: spec.labels[label] for label in (LAUNCH_LABEL, JOB_LABEL)}):
                    return found[0]
                time.sleep(self.poll_s / 2)
            raise HubError(f"The {spec.name} Job may not have started, and was not sent again: {error}") from None

    def cancel(self, labels: Mapping[str, str], spare: Iterable[str] = ()) -> list[JobInfo]:
        """Cancel the Jobs with these labels, but for those named, and see that they have ended. Returns them."""
        cancelled: dict[str, JobInfo] = {}
        for attempt in range(5 * TRIES):
            left = [job for job in active(self.jobs(labels)) if name_of(job) not in spare]
            if not left:
                return list(cancelled.values())
            # A watchdog goes last: if this is cut short, it finishes the work.
            for job in [job for job in left if name_of(job) != "watchdog"] or left:
                cancelled[job.id] = job
                try:
                    self.once(functools.partial(self.api.cancel_job, job_id=job.id, namespace=self.namespace))
                except HubError as error:  # what counts is the next listing
                    if error.status in (401, 403):
                        raise
            time.sleep(self.poll_s * min(attempt + 1, 5) / 10)
        raise HubError(f"These Jobs may still be running. Cancel them by hand: {', '.join(job.url for job in left)}")
