"""Replicas join a running proxy through the replicas file."""

from harness.replica import FakeReplica
from harness.rig import eventually


async def start_with_file(rig, path, replicas):
    await rig.start(replicas)
    await rig.new_proxy(wait=False, replicas=[], replicas_file=path)


async def test_a_new_line_joins_and_gets_the_live_versions(rig, tmp_path):
    path = tmp_path / "replicas.txt"
    await start_with_file(rig, path, 2)
    assert (await rig.call("GET", "/health")).status == 503
    first, second = (gateway.url for gateway in rig.gateways)
    path.write_text(f"{first}\n")
    assert (await rig.load("v1")).status == 200
    path.write_text(f"{first}/\n\n# a comment\n{second}")
    await eventually(lambda: rig.serving("v1") == {0, 1})
    assert await rig.servers_of("v1") == {0, 1}
    assert [event["url"] for event in rig.events("joined")] == [first, second]


async def test_a_bad_line_warns_once_and_an_absent_replica_holds_nothing_up(rig, tmp_path):
    path = tmp_path / "replicas.txt"
    await start_with_file(rig, path, [FakeReplica(0), FakeReplica(1)])
    rig.replicas[1].stuck = True
    good, stuck = (gateway.url for gateway in rig.gateways)
    path.write_text(f"hf_secret\n{stuck}\nhttp://[\n{good}/v1\n{good}\n")
    await eventually(lambda: rig.proxy.fleet.up)
    assert (await rig.call("GET", "/health")).status == 200
    assert (await rig.load("v1")).status == 200
    assert await rig.servers_of("v1") == {1}
    ignored = [event["message"] for event in rig.events("warning") if "ignored" in event["message"]]
    assert [message.split()[1] for message in ignored] == ["1", "3", "4"]
    assert "hf_secret" not in str(ignored)
