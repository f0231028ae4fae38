"""Whatever befalls the replicas, an answer comes from the latest weights of its name, and from no older cache."""

import asyncio
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.gateway import Fault
from harness.rig import Rig, eventually

NAMES = st.sampled_from(["a", "b"])
REPLICAS = st.integers(1, 2)  # replica 0 stays healthy, so that every load can succeed
FAULTS = st.builds(
    Fault,
    kind=st.sampled_from(["status", "reset", "lose_reply", "hang"]),
    path=st.sampled_from(["/v1/load", "/v1/unload", "/reset", "/v1/models", "/v1/completions"]),
    times=st.integers(1, 30),
)
STEPS = st.one_of(
    st.tuples(st.just("load"), NAMES),
    st.tuples(st.just("load"), NAMES),
    st.tuples(st.just("unload"), NAMES),
    st.tuples(st.just("kill"), REPLICAS),
    st.tuples(st.just("restart"), REPLICAS),
    st.tuples(st.just("fault"), st.tuples(REPLICAS, FAULTS)),
    st.tuples(st.just("mend"), REPLICAS),
)


async def play(rig, steps):
    latest = {}

    async def check():
        for answer in await asyncio.gather(*(rig.rollout(name) for name in latest for _ in range(3))):
            assert answer.status == 200, answer.text
            assert answer.json["weights"] == answer.json["cache_from"] == latest[answer.json["model"]]

    for weights, (action, subject) in enumerate(steps, 1):
        match action:
            case "load":
                assert (await rig.load(subject, weights)).status == 200
                latest[subject] = weights
            case "unload":
                await rig.unload(subject)
                latest.pop(subject, None)
            case "kill":
                await rig.replicas[subject].stop()
            case "restart":
                await rig.replicas[subject].stop()
                await rig.replicas[subject].start()
            case "fault":
                rig.gateways[subject[0]].faults = [subject[1]]
            case "mend":
                rig.gateways[subject].faults = []
        await check()

    for replica, gateway in zip(rig.replicas, rig.gateways, strict=True):
        gateway.faults = []
        if not replica.alive:
            await replica.start()
    await eventually(lambda: all({n: w for n, (_, w) in r.held.items()} == latest for r in rig.replicas))
    await eventually(lambda: all(rig.serving(name) == {0, 1, 2} for name in latest))
    await check()


@settings(max_examples=20)
@given(st.lists(STEPS, min_size=6, max_size=14))
def test_answers_come_from_the_latest_load(steps):
    async def main():
        with tempfile.TemporaryDirectory() as folder:
            async with Rig(Path(folder)) as rig:
                # Without the policy check, which would hide a wrong replica from this test.
                await play(await rig.start(3, grace_s=0.05, stall_s=0.2, check_policy=False), steps)

    asyncio.run(main())
