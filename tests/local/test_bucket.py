import os
import shutil

import aiohttp
import pytest

from lorakit.local.bucket import LateBucket
from support.rig import TOKEN


@pytest.fixture
def mount(tmp_path):
    class Mount:
        now = 100.0

        def __init__(self):
            self.bucket = LateBucket(tmp_path / "bucket", tmp_path / "mirror", 2.5, miss_s=0, clock=lambda: self.now)

        def publish(self, name, text):
            file = tmp_path / "bucket" / name / "weights"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            os.utime(file, (self.now, self.now))

        def read(self, name, at):
            self.now = at
            file = self.bucket.look(tmp_path / "bucket" / name) / "weights"
            return file.read_text() if file.exists() else None

    return Mount()


def test_a_file_appears_after_the_lag_and_an_overwritten_one_stays_old(mount):
    mount.publish("v1", "old")
    assert [mount.read("v1", at) for at in (102, 103)] == [None, "old"]
    mount.publish("v1", "new")
    assert [mount.read("v1", at) for at in (105, 106)] == ["old", "new"]


def test_a_miss_is_remembered(mount):
    mount.bucket.miss_s = 30
    mount.publish("v1", "here")
    assert [mount.read("v1", at) for at in (100, 129, 130)] == [None, None, "here"]


def test_a_file_can_arrive_in_part(mount):
    mount.bucket.partial_s = 1
    mount.publish("v1", "abcd")
    assert [mount.read("v1", at) for at in (103, 104)] == ["ab", "abcd"]


def test_deletions_reach_the_mirror_and_nothing_outside_the_bucket_does(mount, tmp_path):
    mount.publish("v1", "a")
    mount.publish("../outside", "a")
    assert (mount.read("v1", 200), mount.read("../outside", 200)) == ("a", None)
    shutil.rmtree(tmp_path / "bucket" / "v1")
    assert mount.read("v1", 201) is None


def test_the_replicas_own_disk_is_never_late(tmp_path):
    late = LateBucket(tmp_path, tmp_path / "mirror", 2.5, own_disk=tmp_path / "own")
    assert (
        late.look(tmp_path / "own/v1") == tmp_path / "own/v1" and late.look(tmp_path / "v1") == tmp_path / "mirror/v1"
    )


async def test_the_gateway_checks_the_token_and_takes_faults(rig):
    url = (await rig.start(1)).gateways[0].url
    await rig.stop_proxy()

    async def status(path, token, body=None):
        async with aiohttp.request("PUT" if body else "GET", url + path, json=body, headers=token) as reply:
            return reply.status

    right, faults = {"Authorization": f"Bearer {TOKEN}"}, [{"kind": "status", "status": 504, "times": 1}]
    assert [await status("/health", token) for token in ({}, {"Authorization": "Bearer no"}, right)] == [401, 401, 200]
    assert [await status("/_faults", token, faults) for token in ({}, right)] == [401, 200]
    assert [await status("/health", right) for _ in range(2)] == [504, 200]
