"""A rollout gets the weights that its own client loaded: beside a rival, after a restart, and over old files."""

import asyncio
import errno
import json
import os
import shutil
import threading

import pytest

from harness.files import write_adapter
from harness.gateway import Fault
from harness.replica import FakeReplica
from harness.rig import QUICK, TOKEN, eventually
from lorasync.proxy import tenant
from lorasync.sync import LoadError, Sync

both_transports = pytest.mark.parametrize("transport", ["bucket", "direct"])


async def weights(rig, name):
    answers = [(await rig.rollout(name)).json for _ in range(4)]
    assert {answer["model"] for answer in answers} == {name}
    return {answer[key] for answer in answers for key in ("weights", "cache_from")}


@both_transports
async def test_two_proxies_with_the_same_names_leave_each_other_alone(rig, transport):
    await rig.start(transport=transport)
    rival = rig.rival()
    await rig.load("v1", effect=1)
    rollouts = await rig.open_rollouts("v1")
    await rival.new_proxy(transport=transport)
    assert (await rival.load("v1", effect=2)).status == 200
    assert {answer.json["weights"] for answer in await rig.finish(rollouts)} == {1}
    assert (await weights(rig, "v1"), await weights(rival, "v1")) == ({1}, {2})
    assert [card["id"] for card in (await rig.call("GET", "/v1/models")).json["data"]] == ["base", "v1"]
    assert (await rig.rollout(rival.proxy.sync.model("v1"))).status == 404
    await rival.unload("v1")
    await rival.stop_proxy()
    assert await weights(rig, "v1") == {1}
    assert not rig.abandoned() and not rig.events("lost", "warning")


@pytest.mark.parametrize("fault", ["was barred", "missed a reload"])
async def test_a_new_proxy_serves_only_what_it_has_loaded_itself(rig, fault):
    await rig.start(grace_s=0.2)
    rig.replicas[1].ignores_adapters = fault == "was barred"
    await rig.load("v1", effect=1)
    if fault == "missed a reload":
        rig.gateways[1].faults = [Fault("status", "/v1/load"), Fault("status", "/v1/unload")]
    await rig.load("v1", effect=2)
    await rig.kill_proxy()
    rig.gateways[1].faults = []
    await rig.new_proxy()
    answer = await rig.rollout("v1")
    assert answer.status == 404 and "since it started" in answer.text
    await rig.load("v1", effect=3)
    assert await weights(rig, "v1") == {3}


async def test_a_resume_on_fresh_replicas_whose_mount_shows_the_old_files(rig):
    await rig.start(1)
    rig.late(0, 0.2, miss_s=0)
    folder = rig.bucket / "v1"
    write_adapter(folder, effect=1)
    await eventually(lambda: rig.replicas[0].mount.read_folder(folder))
    shutil.rmtree(folder)
    await rig.load("v1", effect=2)
    assert await weights(rig, "v1") == {2}


async def stops_and_leaves_nothing(rig, trainers_folders):
    await rig.stop_proxy()
    assert sorted(os.listdir(rig.bucket)) == trainers_folders
    for replica in rig.replicas:
        assert not replica.adapters and not (replica.receives and replica.on_disk())


@both_transports
@pytest.mark.parametrize("last", ["a reload", "an unload", "an unload that fails", "a replica set aside"])
async def test_a_proxy_that_stops_leaves_nothing_behind(rig, transport, last):
    await rig.start(1, transport=transport, poll_s=3600)  # so no poll tidies up before the stop
    for name in ("v1", "v2", "v2"):
        await rig.load(name)
    if last == "an unload that fails":
        rig.gateways[0].faults = [Fault("status", "/v1/unload", times=1)]
    if last.startswith("an unload"):
        await rig.unload("v1")
    if last == "a replica set aside":
        rig.proxy.sync.watcher.set_aside(rig.proxy.fleet.replicas[0], "it was slow")
    await stops_and_leaves_nothing(rig, ["v1", "v2"])


async def test_a_load_that_the_replica_is_still_reading_is_unloaded_too(rig):
    """vLLM lists an adapter only once it has read it, and makes an unload of that name wait until then."""
    (replica,) = (await rig.start(1)).replicas
    replica.read_s = 3600
    load = asyncio.create_task(rig.load("v1"))
    await eventually(lambda: replica.reading)
    model = rig.proxy.sync.model("v1")
    load.cancel()
    await stops_and_leaves_nothing(rig, ["v1"])
    assert [json.loads(body) for *_, body in replica.posts("/v1/unload")] == [{"lora_name": model}]


async def test_a_copy_that_is_half_made_is_removed_too(rig, monkeypatch):
    await rig.start(1)
    stopped = threading.Event()
    monkeypatch.setattr(shutil, "copyfile", lambda *_: stopped.wait(20))
    load = asyncio.create_task(rig.load("v1"))
    await eventually(lambda: list(rig.bucket.glob(".v1-*")))
    load.cancel()
    await stops_and_leaves_nothing(rig, ["v1"])
    stopped.set()


@pytest.mark.parametrize(("code", "status"), [(errno.ENOSPC, 400), (errno.EROFS, 200)])
async def test_a_full_disk_fails_the_load_and_a_read_only_folder_is_loaded_as_it_is(rig, monkeypatch, code, status):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    await rig.start(1)
    monkeypatch.setattr(shutil, "copyfile", refuse)
    answer = await rig.load("v1")
    assert answer.status == status and ("No space left" in answer.text) == (status == 400)
    assert os.listdir(rig.bucket) == ["v1"]


@pytest.mark.parametrize("name", ['a "b"\\', "模型/v1", "x" * 256])
async def test_any_name_comes_back_as_it_was_given(rig, name):
    await rig.start(1)
    assert (await rig.load(name, effect=2, folder="adapter")).status == 200
    assert await weights(rig, name) == {2}


async def test_a_second_trl_script_on_one_proxy_is_refused_while_the_first_runs(rig, monkeypatch):
    async def load(script, name, effect):
        return await rig.load(name, effect, folder=f"{script}/.vllm_lora/{name}")

    await rig.start(1)
    await load("first", "v1", 1)
    await load("first", "v2", 1)
    second = asyncio.create_task(load("second", "v1", 2))
    while not second.done():
        assert await weights(rig, "v1") == {1}
    assert (await second).status == 400 and "first/.vllm_lora" in (await second).text

    monkeypatch.setattr(tenant, "QUIET_S", 0.2)
    assert (await load("second", "v1", 2)).status == 200
    assert await weights(rig, "v1") == {2} and (await rig.rollout("v2")).status == 404


def sync_for(rig, **settings):
    timings = {key: QUICK[key] for key in ("retry_s", "load_timeout_s")} | {"poll_s": 0.2}
    return Sync([gateway.url for gateway in rig.gateways], TOKEN, **timings, **settings)


async def asked_directly(rig, model):
    async with rig.session.post(rig.replicas[0].url + "/v1/completions", json={"model": model}) as reply:
        answer = await reply.json()
    return {answer["weights"], answer["cache_from"]}


@both_transports
async def test_a_sync_keeps_its_name_while_it_runs_and_the_next_one_takes_it_over(rig, transport):
    (replica,) = (await rig.start(1, transport=transport)).replicas
    await rig.stop_proxy()
    async with sync_for(rig, transport=transport) as later:
        async with sync_for(rig, transport=transport) as first:
            await first.load("v1", write_adapter(rig.bucket / "first", effect=1))
            with pytest.raises(LoadError, match="another running program has an adapter named v1"):
                await later.load("v1", write_adapter(rig.bucket / "later", effect=2))
            assert first.servers("v1") and await asked_directly(rig, "v1") == {1}
            assert not [call for call in replica.posts("/v1/unload") if b'"v1"' in call[2]]
        await later.load("v1", rig.bucket / "later")
        assert await asked_directly(rig, "v1") == {2} and list(replica.adapters) == ["v1"]


async def test_a_sync_stops_offering_a_name_that_was_taken_from_it(rig):
    (replica,) = (await rig.start(1)).replicas
    await rig.stop_proxy()
    async with sync_for(rig) as sync:
        await sync.load("v1", write_adapter(rig.bucket / "v1", effect=1))
        replica.adapters["v1"], replica.cache["v1"] = ("/another/program", 2), 2
        await eventually(lambda: not sync.servers("v1"))
        await eventually(lambda: sync.servers("v1"))
        assert await asked_directly(rig, "v1") == {1}


@pytest.mark.parametrize("fault", [None, "lose_reply", "status"])
async def test_a_sync_that_loads_a_name_again_finds_no_old_cache_and_a_new_name_costs_none(rig, fault):
    (replica,) = (await rig.start([FakeReplica()])).replicas
    await rig.stop_proxy()
    async with sync_for(rig) as sync:
        for effect, name in enumerate(["v1", "v2", "v1", "v2"], 1):
            rig.gateways[0].faults = [Fault(fault, "/v1/load", times=2)] if fault else []
            await sync.load(name, write_adapter(rig.bucket / name, effect))
            assert await asked_directly(rig, name) == {effect}
            if effect == 2:
                assert len(replica.posts("/reset")) == 1
                await sync.unload("v2")


async def test_two_syncs_with_private_names_share_a_name(rig):
    await rig.start(1)
    async with sync_for(rig, private_names=True) as first, sync_for(rig, private_names=True) as second:
        for effect, sync in enumerate([first, second], 1):
            await sync.load("v1", write_adapter(rig.bucket / "v1", effect))
        assert [await asked_directly(rig, sync.model("v1")) for sync in (first, second)] == [{1}, {2}]
