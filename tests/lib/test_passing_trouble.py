"""Trouble that passes costs no open rollout, and trouble that stays is not silent."""

import asyncio
import errno
import json
import logging
import time
from types import SimpleNamespace

import aiohttp
import pytest

from harness.gateway import Fault
from harness.rig import eventually
from lorasync.proxy import abandoned, metrics
from lorasync.proxy import watch as rollout_watch
from lorasync.proxy.records import Records
from lorasync.sync import install, policy_check, watch


async def none_was_lost(rig, rollouts):
    assert {answer.status for answer in await rig.finish(rollouts)} == {200}
    assert rig.abandoned() == 0 and not any(replica.aborted for replica in rig.replicas)


@pytest.mark.parametrize("slow", [[0, 1], [1]])
async def test_a_slow_read_of_an_adapter_is_no_stall(rig, slow):
    await rig.start(stall_s=0.4)
    await rig.load("v1")
    rollouts = await rig.open_rollouts("v1")
    for index in slow:
        rig.replicas[index].read_s = 1.0
    assert (await rig.load("v2")).status == 200
    await none_was_lost(rig, rollouts)
    assert not rig.events("down")


async def test_a_load_that_never_ends_excuses_a_stuck_replica_only_for_a_while(rig, monkeypatch):
    monkeypatch.setattr(rollout_watch, "LOAD_TRY_TIMEOUT_S", 0.3)
    await rig.start(stall_s=0.2, grace_s=0.01)
    await rig.load("v1")
    rollouts = await rig.open_rollouts("v1")
    rig.replicas[1].read_s = 3600
    await rig.load("v2")
    await eventually(lambda: rig.abandoned() == 2)
    assert {answer.replica for answer in await rig.finish(rollouts)} == {0}


async def test_one_failed_lookup_costs_nothing(rig, monkeypatch):
    await rig.start(silent_s=60)
    rollouts = await rig.open_rollouts("base")
    replica = rig.proxy.fleet.replicas[1]
    request, failed = replica.request, []

    def fail_once(method, url, *rest):
        if url.path == "/health" and not failed:
            failed.append(True)
            key = aiohttp.client_reqrep.ConnectionKey(url.host, url.port, False, True, None, None, None)
            raise aiohttp.ClientConnectorDNSError(key, OSError("Temporary failure in name resolution"))
        return request(method, url, *rest)

    monkeypatch.setattr(replica, "request", fail_once)
    await eventually(lambda: failed and replica.standing == "up")
    await none_was_lost(rig, rollouts)
    assert not rig.events("down", "crashed")


async def test_one_failed_health_check_stops_new_rollouts_there(rig):
    await rig.start(silent_s=3600)
    rig.gateways[1].faults = [Fault("status", "/health")]
    await eventually(lambda: rig.proxy.fleet.replicas[1].standing == "suspect")
    assert await rig.servers_of("base") == {0}
    rig.gateways[1].faults = []
    await eventually(lambda: rig.proxy.fleet.replicas[1].standing == "up")
    assert await rig.servers_of("base") == {0, 1}


async def test_a_gateway_that_refuses_new_requests_for_a_while_costs_nothing(rig):
    await rig.start(stall_s=10)
    await rig.load("v1")
    rollouts = await rig.open_rollouts("v1")
    rig.gateways[1].faults = [Fault("status")]
    await eventually(lambda: rig.events("down"))
    rig.gateways[1].faults = []
    await eventually(lambda: rig.serving("v1") == {0, 1})
    await none_was_lost(rig, rollouts)


async def test_a_proxy_that_stood_still_blames_nobody(rig):
    await rig.start(stall_s=0.5, silent_s=0.3)
    rollouts = await rig.open_rollouts("base")
    for gateway in rig.gateways:  # stands for the calls under way, which time out meanwhile
        gateway.faults = [Fault("status", "/health", times=1), Fault("status", "/metrics", times=1)]
    time.sleep(0.7)
    await asyncio.sleep(0.2)
    await none_was_lost(rig, rollouts)
    assert not rig.events("down")


@pytest.mark.parametrize("count", [1, 2])
async def test_rollouts_are_never_abandoned_with_nowhere_else_to_go(rig, count):
    await rig.start(count, stall_s=0.3)
    rollouts = await rig.open_rollouts("base")
    for replica in rig.replicas:
        replica.stuck = True
    await eventually(lambda: not rig.proxy.fleet.up)
    await asyncio.sleep(0.1)
    assert rig.abandoned() == 0
    for replica in rig.replicas:
        replica.stuck = replica.hold = False
    assert {answer.status for answer in await asyncio.gather(*rollouts)} == {200}


async def test_rollouts_left_open_by_a_restart_are_redone(rig):
    (replica,) = (await rig.start(1)).replicas
    rollouts = await rig.open_rollouts("base")
    await eventually(lambda: replica.tokens > 20)
    replica.tokens = 0  # as after a restart, with the gateway still holding the connections
    await eventually(lambda: rig.abandoned() == 2)
    assert {answer.status for answer in await rig.finish(rollouts)} == {200}


async def test_a_gateway_that_cuts_long_requests_is_a_warning(rig, caplog):
    await rig.start(1)
    rig.gateways[0].faults = [Fault("cut", "/v1/completions", times=2, status=504, after_s=0.6)]
    rollouts = await rig.open_rollouts("base")
    await eventually(lambda: sum(event["rollouts"] for event in rig.events("abandoned")) == 2)
    assert "favours short replies" in caplog.text
    assert {answer.status for answer in await rig.finish(rollouts)} == {200}


async def test_a_gateway_that_always_cuts_at_one_age_ends_the_run_with_the_cause(rig):
    """TRL would send a failed rollout again, so short ones must fail too."""
    await rig.start(1)
    rig.gateways[0].faults = [Fault("cut", "/v1/completions", status=504, after_s=0.8)]
    rig.replicas[0].hold = True
    long_ones = await asyncio.gather(*(rig.rollout("base") for _ in range(4)))
    rig.replicas[0].hold = False
    await asyncio.sleep(0.1)
    for answer in [*long_ones, await rig.rollout("base"), await rig.load("v1")]:
        assert answer.status >= 400 and "only short replies get through" in answer.text


@pytest.mark.parametrize(
    ("story", "shut_out"),
    [
        ([(10, 10), (20, 10), (31, 11)], True),
        ([(10, 10), (10, 10), (10, 10), (11, 10)], False),  # one crash
        ([(10, 10, 0), (20, 10, 0), (30, 10, 0)], False),  # a gateway that is slow to report an outage
        ([(10, 10), (30, 20), (40, 10), (45, 5)], False),
        ([(10, 10), (20, 10), 15, (40, 10)], False),  # a longer one got through
    ],
)
async def test_only_cuts_at_one_age_and_at_different_times_count(rig, monkeypatch, story, shut_out):
    """Each cut is its time, its age and perhaps the last good health check. A bare number is an answer's age."""
    await rig.start(1)
    (replica,), counter = rig.proxy.fleet.replicas, abandoned.Abandoned(rig.proxy.sync, rig.proxy.records)
    for entry in story:
        if isinstance(entry, int):
            counter.note_answer(replica, entry)
        else:
            monkeypatch.setattr(abandoned, "time", SimpleNamespace(monotonic=lambda now=entry[0]: now))
            replica.healthy_at = entry[2] if len(entry) > 2 else entry[0]
            counter.note_cut(replica, entry[1])
    assert replica.unusable == shut_out


async def test_a_proxy_with_no_file_descriptors_left_names_its_limit_and_blames_nobody(rig, monkeypatch):
    await rig.start(stall_s=0.2, silent_s=0.1)
    rollouts = await rig.open_rollouts("base")

    def no_socket(method, url, *_):
        key = aiohttp.client_reqrep.ConnectionKey(url.host, url.port, False, True, None, None, None)
        raise aiohttp.ClientConnectorError(key, OSError(errno.EMFILE, "Too many open files"))

    with monkeypatch.context() as patch:
        for replica in rig.proxy.fleet.replicas:
            patch.setattr(replica, "request", no_socket)
        answer = await rig.rollout("base")
        await asyncio.sleep(0.5)
    assert answer.status == 503 and "ulimit -n" in answer.text
    assert "ulimit -n" in rig.events("warning")[0]["message"] and not rig.events("down")
    await none_was_lost(rig, rollouts)


async def test_a_replica_that_starts_late_is_marked_as_starting_and_then_said_to_be_in_use(rig, caplog):
    await rig.start(1)
    await rig.replicas[0].stop()
    await rig.new_proxy(wait=False)
    await rig.replicas[0].start()
    await eventually(lambda: rig.events("up"))
    assert rig.events("waiting")[0]["starting"] and "message" not in rig.events("up")[0]
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING][-1].endswith("is in use")


async def test_a_replica_whose_every_completion_fails_is_set_aside(rig):
    await rig.start()
    rig.gateways[1].faults = [Fault("status", "/v1/completions", status=500)]
    async with asyncio.timeout(20):
        while not rig.events("down"):
            assert await rig.servers_of("base") == {0}
    (event,) = rig.events("down")
    assert event["replica"] == 1 and "500" in event["message"]


async def test_a_request_that_fails_everywhere_sets_nobody_aside(rig):
    await rig.start(1)
    assert (await rig.rollout("base", user="poison")).status == 502
    assert (await rig.rollout("base")).status == 200 and not rig.events("down")


async def test_a_token_that_has_worked_is_given_time(rig):
    await rig.start()
    for gateway in rig.gateways:
        gateway.faults = [Fault("status", status=401)]
    load = asyncio.create_task(rig.load("v1"))
    await eventually(lambda: len(rig.events("waiting")) == 2)
    await asyncio.sleep(0.2)
    for gateway in rig.gateways:
        gateway.faults = []
    assert (await load).status == 200


async def test_a_token_that_has_never_worked_is_not(rig, monkeypatch):
    await rig.start()
    monkeypatch.setenv("WRONG_TOKEN", "wrong")
    monkeypatch.setattr(watch, "REFUSAL_PATIENCE_S", 3600)
    await rig.new_proxy(wait=False, token_env="WRONG_TOKEN")
    answer = await rig.load("v1")
    assert answer.status == 400 and "token" in answer.text


@pytest.mark.parametrize(
    ("owner", "name"), [(watch, "errors"), (metrics, "watched"), (install.Installer, "load"), (policy_check, "judge")]
)
async def test_a_background_task_that_raises_is_recorded_and_goes_on(rig, monkeypatch, caplog, owner, name):
    real, calls = getattr(owner, name), []

    def raise_twice(*arguments):
        calls.append(name)
        if len(calls) <= 2:
            raise KeyError("unforeseen")
        return real(*arguments)

    monkeypatch.setattr(owner, name, raise_twice)
    await rig.start()
    for version in ("v1", "v2"):
        assert (await rig.load(version)).status == 200
        assert await rig.servers_of(version) == {0, 1}
    await eventually(lambda: len(calls) > 2)
    (event,) = rig.events("crashed")
    assert "KeyError" in event["message"] and "raise_twice" in event["message"]
    assert [record.levelname for record in caplog.records if "unforeseen" in record.message] == ["WARNING"]


def test_a_row_is_never_glued_to_half_a_line(tmp_path):
    (tmp_path / "sync.jsonl").write_text('{"event": "up"}\n{"eve')
    records = Records(tmp_path)
    for kind in ("pause", "resume"):
        records.add("sync", {"event": kind})
        records.flush()
    first, half, *rest = (tmp_path / "sync.jsonl").read_text().splitlines()
    assert half == '{"eve' and [json.loads(line)["event"] for line in (first, *rest)] == ["up", "pause", "resume"]
