"""The proxy and the sync in a program of one's own."""

import asyncio
import threading

import pytest

from harness.files import write_adapter
from harness.gateway import Fault
from harness.replica import FakeReplica, on_a_thread
from harness.rig import TOKEN, eventually
from lorasync.proxy import Proxy, ProxyConfig
from lorasync.sync import Expected, LoadError, Misconfigured, Sync


@pytest.fixture
def urls():
    with on_a_thread(FakeReplica(0)) as first, on_a_thread(FakeReplica(1)) as second:
        yield [first.url, second.url]


def test_a_blocking_start_that_fails_says_why_and_leaves_no_thread(urls):
    threads = set(threading.enumerate())
    with pytest.raises(Misconfigured, match="not other"), Proxy(ProxyConfig(urls, expected=Expected("other"))):
        pass
    with pytest.raises(OSError, match="in use"), Proxy(ProxyConfig(urls), port=int(urls[0].rpartition(":")[2])):
        pass
    assert set(threading.enumerate()) <= threads


async def test_the_sync_alone_refuses_what_is_wrong_and_refills_a_replica(rig, tmp_path):
    await rig.start()
    await rig.stop_proxy()
    urls = [gateway.url for gateway in rig.gateways]
    with pytest.raises(ValueError, match="list"):
        Sync(urls[0])
    with pytest.raises(Misconfigured, match="--max-lora-rank 1"):
        await Sync(urls, TOKEN, Expected(rank=8)).__aenter__()
    async with Sync(urls, TOKEN) as sync:
        with pytest.raises(LoadError, match="max_lora_rank"):
            await sync.load("v1", write_adapter(tmp_path / "v1", rank=8))
        assert sync.servers("v1") == []
        await sync.load("v2", write_adapter(tmp_path / "v2"))
        rig.replicas[1].adapters.clear()
        await eventually(lambda: "v2" in rig.replicas[1].adapters and sync.servers("v2") == urls)


@pytest.mark.parametrize("transport", ["bucket", "direct"])
async def test_a_cancelled_load_is_undone_and_the_next_waits_for_every_replica(rig, transport):
    await rig.start(transport=transport)
    await rig.stop_proxy()
    urls = [gateway.url for gateway in rig.gateways]
    async with Sync(urls, TOKEN, transport=transport) as sync:
        rig.gateways[1].faults = [Fault("status", "/v1/load")]
        load = asyncio.create_task(sync.load("v1", write_adapter(rig.bucket / "v1")))
        await eventually(lambda: sync.servers("v1") and sync.broadcast.live["v1"].copies[sync.fleet.up[1]].tries > 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(load, 0.01)
        assert not sync.broadcast.live and not rig.replicas[0].adapters
        rig.gateways[1].faults, rig.replicas[1].read_s = [], 0.3
        await sync.load("v2", write_adapter(rig.bucket / "v2"))
        assert sync.servers("v2") == urls and list(rig.replicas[1].adapters) == ["v2"]


async def test_a_proxy_that_stops_during_a_load_leaves_no_task(rig):
    await rig.start(1)
    load = asyncio.create_task(rig.load_from("v1", "/nowhere"))
    await eventually(lambda: rig.replicas[0].posts("/v1/load"))
    load.cancel()
    rig.replicas[0].stuck = True  # so its unload does not end either
    await rig.stop_proxy()
    assert not [task for task in asyncio.all_tasks() if task.get_coro().__qualname__.startswith("Broadcast")]


async def test_the_sync_alone_gives_up_after_its_timeout(urls):
    async with Sync(urls, load_timeout_s=0.2) as sync:
        with pytest.raises(LoadError, match=r"in 0\.2 s.*No adapter found") as failure:
            await sync.load("v1", "/nowhere")
    assert not failure.value.permanent


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"urls": ["127.0.0.1:1"]}, "a URL such as"),
        ({"urls": ["http://127.0.0.1:1/v1"]}, "without /v1"),
        ({"urls": ["http://127.0.0.1:1", "http://127.0.0.1:1/"]}, "twice"),
        ({"urls": ["http://me:secret@127.0.0.1:1"]}, "no credentials"),
        ({"token": "secret\n"}, "line break"),
        ({"load_timeout_s": 0}, "above 0"),
    ],
)
def test_the_sync_alone_checks_its_arguments_as_the_proxy_does(arguments, complaint):
    with pytest.raises(ValueError, match=complaint) as error:
        Sync(**{"urls": ["http://127.0.0.1:1"]} | arguments)
    assert "secret" not in str(error.value)
