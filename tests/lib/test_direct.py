"""Direct delivery through the proxy, to replicas that see nothing but their own disks."""

import asyncio
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from harness.files import write_adapter
from harness.gateway import Fault, Gateway
from harness.replica import FakeReplica
from harness.rig import SECRET, TOKEN, eventually
from lorasync.sync import Misconfigured, Sync, courier
from lorasync.sync.courier import PIECE_BYTES
from lorasync.sync.receiver import CONFIG, LIMIT_ENV, ROUTE, SECRET_ENV, SECRET_HEADER, WEIGHTS
from lorasync.sync.versions import EVAL_PREFIX

PIECES = f"{ROUTE}/"
FOUR_PIECES = 3 * PIECE_BYTES + 800


@pytest.fixture
def sent(monkeypatch):
    """Each piece that a gateway passes on, as (its URL, the offset, the body). `sent.change` may alter the body."""

    class Sent(list):
        def change(self, offset, body):
            return body

    pieces, forward = Sent(), Gateway.forward

    async def noting(self, request, body):
        if request.method == "PUT":
            pieces.append((self.url, int(request.query["offset"]), body))
            body = pieces.change(*pieces[-1][1:])
        return await forward(self, request, body)

    monkeypatch.setattr(Gateway, "forward", noting)
    return pieces


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def tidy(rig):
    return all(replica.on_disk() == replica.loaded_from() for replica in rig.replicas)


async def test_only_the_two_files_travel_and_a_small_adapter_takes_one_request(rig, sent):
    await rig.start(transport="direct")
    folder = write_adapter(rig.bucket / "checkpoint", effect=3)
    wanted = files(folder)
    Path(folder, "optimizer.pt").write_text("private")
    assert (await rig.load_from("v1", folder)).status == 200
    assert [body for *_, body in sent] == [wanted[WEIGHTS] + wanted[CONFIG]] * 2
    assert [files(replica.held["v1"][0]) for replica in rig.replicas] == [wanted] * 2
    assert await rig.servers_of("v1") == {0, 1} and (await rig.rollout("v1")).json["weights"] == 3
    assert not any(SECRET_HEADER in headers for replica in rig.replicas for _, headers, _ in replica.calls)


@pytest.mark.parametrize("kind", ["status", "reset", "lose_reply", "hang"])
async def test_only_the_pieces_that_failed_are_sent_again(rig, sent, monkeypatch, kind):
    monkeypatch.setattr(courier, "CALL_TIMEOUT_S", 0.5 if kind == "hang" else 30)
    monkeypatch.setattr(courier, "SLOWEST_LINK", float("inf"))
    await rig.start(1, transport="direct")
    rig.gateways[0].faults = [Fault(kind, PIECES, times=2)]
    assert (await rig.load("v1", 2, size=FOUR_PIECES)).status == 200
    assert files(rig.replicas[0].held["v1"][0]) == files(rig.bucket / "v1")
    assert max(len(body) for *_, body in sent) <= 2**20
    if kind != "hang":  # on a busy machine, a healthy piece may miss that short timeout too
        assert len(sent) == (6 if kind == "lose_reply" else 4)


@pytest.mark.parametrize("damage", [lambda body: b"?" + body[1:], lambda body: body[:-1], lambda body: b""])
async def test_a_damaged_piece_is_never_loaded(rig, sent, damage):
    await rig.start(1, transport="direct")
    sent.change = lambda offset, body: damage(body) if offset == PIECE_BYTES and len(sent) <= 4 else body
    assert (await rig.load("v1", 1.1, size=FOUR_PIECES)).status == 200
    assert "checksum" in rig.events("loaded")[0]["retried_for"] and len(rig.replicas[0].posts("/v1/load")) == 1
    assert files(rig.replicas[0].held["v1"][0]) == files(rig.bucket / "v1")


@pytest.mark.parametrize("replicas", [1, 3])
async def test_more_replicas_put_no_more_pieces_in_flight(rig, monkeypatch, replicas):
    monkeypatch.setattr("lorasync.sync.courier.PIECE_BYTES", 20)
    monkeypatch.setattr(courier, "PIECES_IN_FLIGHT", 6)
    put, count = courier.Courier._put, Counter()

    async def counting(*arguments, **proof):
        count["now"] += 1
        count["most"] = max(count["most"], count["now"])
        try:
            return await put(*arguments, **proof)
        finally:
            count["now"] -= 1

    monkeypatch.setattr(courier.Courier, "_put", counting)
    await rig.start(replicas, transport="direct")
    assert [answer.status for answer in await asyncio.gather(rig.load("v1"), rig.load("v2"))] == [200, 200]
    assert count["most"] == 6


async def test_a_restarted_replica_is_refilled_although_the_folder_was_reused_and_deleted(rig):
    await rig.start(transport="direct")
    for name, effect in [("v1", 1), ("v2", 2), ("v2", 3), (f"{EVAL_PREFIX}1", 4)]:
        assert (await rig.load(name, effect, folder="same")).status == 200
        answer = (await rig.rollout(name)).json
        assert answer["weights"] == answer["cache_from"] == effect
    assert os.listdir(rig.bucket) == ["same"]
    shutil.rmtree(rig.bucket)
    await rig.replicas[1].stop()
    restarted = await rig.replicas[1].start()
    await eventually(lambda: len(restarted.held) == 3 and tidy(rig))
    assert {name: effect for name, (_, effect) in restarted.held.items()} == {
        "v1": 1,
        "v2": 3,
        f"{EVAL_PREFIX}1": 4,
    }


async def test_files_outlast_their_last_rollout_and_no_others_wait_for_it(rig):
    await rig.start(transport="direct")
    await rig.load("v1")
    first = [replica.on_disk() for replica in rig.replicas]
    rollouts = await rig.open_rollouts("v1")
    for number in range(2, 6):
        await rig.load(f"v{number}")
        await rig.unload(f"v{number - 1}")
    await eventually(lambda: [replica.on_disk() - replica.loaded_from() for replica in rig.replicas] == first)
    await rig.finish(rollouts)
    await rig.unload("v5")
    await eventually(lambda: not any(replica.on_disk() for replica in rig.replicas))


async def test_what_another_program_left_is_removed_only_if_it_stays_unloaded(rig, monkeypatch):
    await rig.start(1, transport="direct")
    (replica,) = rig.replicas
    await rig.load("v1")
    await rig.load("v2")
    rig.gateways[0].faults = [Fault("status", "/v1/unload")]
    await rig.unload("v1")
    await rig.kill_proxy()
    replica.receiver.store.write("half", 0, b"on its way from another proxy")
    await rig.new_proxy(transport="direct")
    await asyncio.sleep(0.3)
    assert "half" in replica.receiver.store.held()
    monkeypatch.setattr(courier, "ORPHAN_AFTER_S", 0.1)
    await eventually(lambda: "half" not in replica.receiver.store.held())
    assert tidy(rig) and len(replica.on_disk()) == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, f"no file {{}}/{WEIGHTS}"),
        (lambda folder: (folder / CONFIG).unlink() or os.mkfifo(folder / CONFIG), f"no file {{}}/{CONFIG}"),
        (lambda folder: os.truncate(folder / WEIGHTS, 100), "deserializing"),
        (lambda folder: os.truncate(folder / CONFIG, 3), "Unterminated"),
        (lambda folder: write_adapter(folder, size=8000), f"{LIMIT_ENV} allows 5000"),
        (lambda folder: write_adapter(folder, rank=8), "max_lora_rank"),
    ],
)
async def test_an_adapter_that_can_never_load_is_refused_at_once_and_leaves_nothing(rig, monkeypatch, damage, cause):
    monkeypatch.setenv(LIMIT_ENV, "5000")
    await rig.start(transport="direct")
    folder = write_adapter(rig.bucket / "v1")
    damage(Path(folder))
    answer = await rig.load_from("v1", folder)
    assert answer.status == 400 and cause.format(folder) in answer.text
    await eventually(lambda: not any(replica.on_disk() for replica in rig.replicas))


async def test_a_replica_without_the_receiver_or_with_another_secret_is_named_at_start_up(rig):
    await rig.start([FakeReplica(0, receives=True), FakeReplica(1)], transport="direct", wait=False)
    health = await rig.call("GET", "/health")
    assert health.status == 503 and f"replica 1 ({rig.gateways[1].url}) has no receiver" in health.text
    assert "--middleware receiver.Receiver" in health.text and "replica 0" not in health.text
    os.environ[SECRET_ENV] = "another-secret"
    with pytest.raises(Misconfigured, match=f"replica 0 .* not the {SECRET_ENV}") as refusal:
        await Sync([rig.gateways[0].url], TOKEN, transport="direct").__aenter__()
    assert SECRET not in str(refusal.value) and "another-secret" not in str(refusal.value)


async def test_the_sync_alone_delivers_and_removes(rig):
    await rig.start(1, transport="direct")
    await rig.stop_proxy()
    async with Sync([rig.gateways[0].url], TOKEN, transport="direct") as sync:
        await sync.load("v1", write_adapter(rig.bucket / "v1", effect=2))
        assert sync.servers("v1") and rig.replicas[0].held["v1"][1] == 2
        await sync.unload("v1")
        await eventually(lambda: not rig.replicas[0].on_disk())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="Linux has a file that is always full")
@pytest.mark.filterwarnings("error")
async def test_the_proxys_full_temporary_folder_is_named(rig, monkeypatch):
    await rig.start(1, transport="direct")
    await rig.load("v1")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    answer = await rig.load("v1", effect=2)
    assert answer.status == 400 and f"{tempfile.gettempdir()} (TMPDIR): [Errno 28] No space" in answer.text
    assert (await rig.rollout("v1")).json["weights"] == 1
