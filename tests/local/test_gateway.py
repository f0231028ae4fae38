"""The kit's gateway and late bucket between the real proxy and fake replicas, and the plan for direct delivery."""

import asyncio

import aiohttp
import pytest

from lorakit.errors import InputError
from lorakit.launch import describe, load_recipe, plan, run
from lorakit.local.gateway import Fault
from lorasync.sync.receiver import SECRET_ENV
from support.rig import SECRET, eventually


@pytest.mark.parametrize(("kind", "arrivals"), [("status", 1), ("reset", 1), ("lose_reply", 2), ("cut", 2)])
async def test_a_fault_costs_one_try(rig, kind, arrivals):
    (replica,) = (await rig.start(1)).replicas
    replica.calls.clear()
    rig.gateways[0].faults = [Fault(kind, "/v1/completions", times=1, after_s=0.2)]
    assert (await rig.rollout("base", max_tokens=30, ignore_eos=kind == "cut")).status == 200
    assert (rig.proxy.records.counts["retried", 0], len(replica.calls)) == (1, arrivals)


async def test_a_hang_lasts_until_it_is_removed_and_a_disconnect_is_passed_on(rig):
    (replica,) = (await rig.start(1)).replicas
    replica.hold, rig.gateways[0].faults = True, [Fault("hang", "/v1/completions")]
    rollout = asyncio.create_task(rig.rollout("base"))
    await asyncio.sleep(0.1)
    assert not replica.open
    rig.gateways[0].faults = []
    await eventually(lambda: replica.open)
    rollout.cancel()
    await eventually(lambda: replica.aborted)


async def test_a_stream_streams_and_breaks_with_its_replica(rig):
    (replica,) = (await rig.start(1)).replicas
    replica.hold = True
    async with rig.session.post(rig.proxy.url + "/v1/completions", json={"prompt": "a", "stream": True}) as reply:
        assert await reply.content.readuntil(b"\n\n") == b"data: first\n\n"
        await replica.stop()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


@pytest.mark.parametrize(
    ("bucket", "cause"),
    [({"lag_s": 0.3, "miss_s": 0.1}, "No adapter found"), ({"lag_s": 0, "partial_s": 0.4}, "incomplete metadata")],
)
async def test_a_replica_reads_its_own_late_view_and_lists_the_buckets_path(rig, bucket, cause):
    await rig.start(1)
    rig.late(0, **bucket)
    assert (await rig.load("v1")).status == 200
    assert cause in rig.events("loaded")[0]["retried_for"]
    (copy,) = rig.bucket.glob(".v1-*")
    await eventually(lambda: rig.proxy.fleet.replicas[0].adapters == {rig.proxy.sync.model("v1"): str(copy)})


async def test_a_delivery_passes_it_and_is_never_late(rig):
    await rig.start(1, transport="direct")
    assert (await rig.load("v1", effect=2)).status == 200
    assert (await rig.rollout("v1")).json["weights"] == 2


def test_replicas_of_ones_own_need_the_secret_and_the_plan_says_what_to_add(monkeypatch, tmp_path):
    monkeypatch.delenv(SECRET_ENV, raising=False)
    recipe = load_recipe(transport="direct", replica_urls="http://127.0.0.1:1")
    with pytest.raises(InputError, match=SECRET_ENV):
        run(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    monkeypatch.setenv(SECRET_ENV, SECRET)
    text = describe(plan(recipe))
    wanted = ["--middleware receiver.Receiver", "PYTHONPATH=FOLDER", SECRET_ENV, "receiver.py", "--transport direct"]
    assert all(words in text for words in wanted) and SECRET not in text
