import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lorasync.errors import InputError
from lorasync.launch import describe, load_recipe, plan
from lorasync.launch.api import _confirmer
from lorasync.launch.jobs.cost import estimate
from lorasync.launch.jobs.specs import Launch, job_specs, run_name
from lorasync.launch.jobs.watchdog import reason_to_stop
from lorasync.presets import PRESETS

ON_JOBS = [name for name in PRESETS if name != "laptop"]


def test_the_presets_hold_the_published_settings():
    keys = ("replicas", "in_flight", "queue_size", "token_budget", "accumulation", "gradient_checkpointing", "retry_s")
    recipes = [load_recipe(f"run{number}") for number in range(1, 6)]
    assert [tuple(getattr(recipe, key) for key in keys) for recipe in recipes] == [
        (2, 128, 512, 0, 64, True, 2),
        (2, 128, 512, 16384, 6, True, 2),
        (2, 128, 512, 16384, 6, False, 2),
        (3, 128, 512, 16384, 6, False, 0.5),
        (3, 384, 768, 16384, 6, False, 0.5),
    ]
    assert {(r.sync, r.rank, r.alpha, r.learning_rate, r.max_tokens, r.steps) for r in recipes} == {
        ("pause", 1, 2, 4e-5, 3000, 500)
    }
    assert recipes[0].micro_batch * recipes[0].accumulation * recipes[0].ranks == 128


def test_the_plan_of_run5():
    planned = plan(load_recipe("run5", seed=1))
    assert [job["flavor"] for job in planned["jobs"]] == ["cpu-basic", "h200", "h200", "h200", "h200x2"]
    assert planned["cost"]["per_hour_usd"] == 25.04 and planned["cost"]["expected_minutes"] == 53 + 10
    assert planned["differences"][0] == "seed is 1 (run5: 0)."
    assert all(word in describe(planned) for word in ("hf jobs run", "Per hour", "Expected", "At worst"))
    assert "Warning" in describe(plan(load_recipe("run5", max_cost_usd=10)))


@pytest.mark.parametrize("preset", ON_JOBS)
def test_every_presets_cap_leaves_room_for_its_run(preset):
    cost = estimate(load_recipe(preset))
    assert cost.expected_usd * 1.3 < cost.worst_usd <= cost.cap_usd


@given(st.floats(0.01, 1000), st.integers(1, 8))
def test_the_timeouts_keep_any_cap(cap, replicas):
    recipe = load_recipe("run5", max_cost_usd=cap, replicas=replicas)
    try:
        cost = estimate(recipe)
    except InputError:
        assume(False)
    hourly = {"cpu-basic": 0.01, "h200": 5.01, "h200x2": 10}
    specs = job_specs(Launch(recipe, "run", "user", "id"), cost)
    assert sum(hourly[spec.flavor] * (spec.timeout_s + 60) / 3600 for spec in specs) <= cap + 1e-9
    assert min(spec.timeout_s for spec in specs) > 0  # the Hub reads 0 as half an hour


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"max_cost_usd": 1}, "starting up"), ({"replica_flavor": "t4-small"}, "cannot run"), ({"ranks": 1}, "ranks=2")],
)
def test_a_launch_that_cannot_work_is_refused(changes, complaint):
    with pytest.raises(InputError, match=complaint):
        plan(load_recipe("run5", **changes))


@pytest.mark.parametrize("answer", ["false", "False", "true", 1, None, False, lambda _: "no"])
def test_only_true_itself_is_a_yes(answer):
    assert not _confirmer(answer, print)("Spend?")


def test_any_folder_name_makes_a_valid_and_distinct_label():
    names = [run_name(name) for name in ("run5", "my run", "my.run", "é" * 200)]
    assert names[0] == "run5" and len(set(names)) == 4
    assert all(len(name) < 80 and name.isascii() and name.replace("-", "").isalnum() for name in names)
    assert [run_name(name) for name in names] == names  # what `status` prints can be passed to `stop`


@pytest.mark.parametrize(
    ("stages", "seconds", "reason"),
    [
        ({"replica-0": "ERROR", "replica-1": "RUNNING", "trainer": "RUNNING"}, 999, None),
        ({"replica-0": "SCHEDULING", "trainer": "RUNNING"}, 800, None),
        ({"replica-0": "RUNNING", "trainer": "DELETED"}, 1, "trainer has ended"),
        ({"replica-0": "RUNNING", "trainer": "RUNNING"}, 5001, "spending cap"),
    ],
)
def test_the_watchdogs_rules(stages, seconds, reason):
    found = reason_to_stop(stages, seconds, Namespace(poll_s=10, scheduling_timeout_s=900, timeout_s=5000))
    assert reason in found if reason else found is None


@pytest.mark.slow
def test_the_printed_hf_commands_submit_the_same_jobs(hub):
    hub.executes, hub.buckets = False, {"tester/lorasync": True}
    recipe = load_recipe("smoke", replicas=1, vllm_args=["--chat-template", "it's $(odd); text"])
    specs = job_specs(Launch(recipe, "run", "tester", "id"), estimate(recipe))
    env = hub.env | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    for spec in specs:
        subprocess.run(["bash", "-c", spec.cli()], env=env, check=True, capture_output=True)
        sent = hub.jobs[-1].request
        assert (sent["dockerImage"], sent["command"], sent["flavor"]) == (spec.image, spec.command, spec.flavor)
        assert (sent["labels"], sent["environment"], sent["timeoutSeconds"]) == (spec.labels, spec.env, spec.timeout_s)
        assert (sent["volumes"][0]["readOnly"], sent["secrets"]) == (not spec.writes, {"HF_TOKEN": hub.token})
        assert sent.get("expose", {}).get("ports", []) == spec.expose
