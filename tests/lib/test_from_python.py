"""The proxy and the sync in a program of one's own."""

import threading

import pytest

from harness.files import write_adapter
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
