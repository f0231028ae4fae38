"""The manual's examples of the sync and the proxy, run as they are printed, and the names that it promises."""

import re

import pytest

from lorasync.sync.receiver import ROUTE, SECRET_HEADER
from lorasync.sync.versions import EVAL_PREFIX
from support import ROOT
from support.fake_replica import FakeReplica, on_a_thread, write_adapter


def example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    return names["publish_and_sample"]


@pytest.fixture
def urls():
    with on_a_thread(FakeReplica(0)) as first, on_a_thread(FakeReplica(1)) as second:
        yield [first.url, second.url]


def test_the_proxy_from_blocking_code_twice(urls, tmp_path):
    for effect in (2, 3):
        assert example("proxy.md")(urls, write_adapter(tmp_path / "a", effect))["weights"] == effect


async def test_the_sync_alone_twice(urls, tmp_path):
    for effect in (2, 3):
        answer = await example("sync.md")(urls, write_adapter(tmp_path / "a", effect))
        assert answer["weights"] == answer["cache_from"] == effect


async def test_the_names_on_the_wire(rig):
    """tests/lib does not spell these out, so that there the package's name stands for nothing else."""
    assert (ROUTE, SECRET_HEADER, EVAL_PREFIX) == ("/lorasync/adapters", "x-lorasync-secret", "lorasync-eval-")
    await (await rig.start(1)).rollout("base")
    assert 'lorasync:cached_tokens_total{replica="0"} 32' in (await rig.call("GET", "/metrics")).text
