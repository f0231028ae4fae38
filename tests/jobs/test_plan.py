import os
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lorakit.errors import InputError
from lorakit.launch import describe, doctor_jobs, load_recipe, plan
from lorakit.launch.api import _confirmer
from lorakit.launch.jobs import watchdog
from lorakit.launch.jobs.cost import START_UP_S, estimate, slowest_rollout_s
from lorakit.launch.jobs.hardware import ATTENTION_KERNEL, FLAVORS
from lorakit.launch.jobs.offer import not_rehearsed
from lorakit.launch.jobs.specs import Launch, job_specs
from lorakit.launch.jobs.watchdog import reason_to_stop
from lorakit.local import toy
from lorakit.presets import PRESETS
from lorakit.recipe import parse_setting
from lorakit.runfolder import write_json
from lorakit.runfolder.names import label_of
from lorakit.sizes import size_of, trainer_gb

ON_JOBS = [name for name in PRESETS if PRESETS[name].get("backend") == "jobs"]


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
    assert all(word in describe(planned) for word in ("The grader", "attention is 'kernels-community/flash-attn3@v2'"))
    assert "Warning" in describe(plan(load_recipe("run5", max_cost_usd=10)))


@pytest.mark.parametrize("preset", ON_JOBS)
def test_every_presets_cap_leaves_room_for_its_run(preset):
    cost = estimate(load_recipe(preset))
    assert cost.expected_usd * 1.3 < cost.worst_usd <= cost.cap_usd


def test_budget_costs_about_a_dollar_and_would_finish_at_a_third_of_its_pace():
    recipe = load_recipe("budget")
    cost = estimate(recipe)
    assert cost.expected_usd < 1.25 and cost.worst_usd <= 3
    assert START_UP_S + recipe.steps * 3 * cost.step_s < cost.timeout_s
    assert trainer_gb(recipe, size_of(recipe.model), 1) < 0.6 * FLAVORS[recipe.trainer_flavor].gpu.gb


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
    [
        ({"max_cost_usd": 1}, "starting up"),
        ({"replica_flavor": "t4-small"}, "t4-small is a T4, which lacks the bfloat16"),
        ({"trainer_flavor": "h300"}, "h300 is no known GPU. Choose from l4x1, "),
        ({"ranks": 1}, "ranks=2"),
        (
            {"trainer_flavor": "rtx-pro-6000x2"},
            "attention=sdpa.*sm90. This would fit: --set trainer_flavor=h200x2$",
        ),
        ({"trainer_flavor": "rtx-pro-6000x2", "attention": f"{ATTENTION_KERNEL}@v1"}, "only for sm80 and sm90"),
        ({"trainer_flavor": "a10g-largex2"}, "24 GB a GPU"),
        ({"max_tokens": 16_000, "context": 16_384}, "4096 positions"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(changes, complaint):
    with pytest.raises(InputError, match=complaint):
        plan(load_recipe("run5", **changes))


def test_a_plan_follows_the_choice_of_attention():
    published = plan(load_recipe("run5", attention=f"{ATTENTION_KERNEL}@v1", step_timeout_s=60))
    assert not [line for line in published["differences"] if "attention" in line or "step_timeout" in line]

    default, sdpa = load_recipe("run5"), load_recipe("run5", attention="sdpa")
    assert plan(sdpa)["differences"][0] == f"attention is 'sdpa' (run5: '{ATTENTION_KERNEL}@v1')."
    assert estimate(sdpa).step_s > estimate(default).step_s
    masks_gb = trainer_gb(sdpa, size_of(sdpa.model), 2) - trainer_gb(default, size_of(sdpa.model), 2)
    assert masks_gb == pytest.approx(28 * 2 * 16_384**2 / 1e9)

    on_newer_gpus = {"trainer_flavor": "rtx-pro-6000x2"}
    assert "attention" not in "".join(plan(load_recipe("run5", attention="sdpa", **on_newer_gpus))["unchecked"])
    assert "attention=me/mine" in plan(load_recipe("run5", attention="me/mine", **on_newer_gpus))["unchecked"][0]


def test_smoke_trains_on_after_an_unload_a_deleted_folder_and_a_pruned_checkpoint():
    smoke = load_recipe("smoke")
    before_the_last = smoke.steps - 1
    newest_version = 1 + before_the_last // smoke.sync_every
    assert newest_version - (smoke.max_staleness + 1) > 1  # TRL unloads that version, and deletes the one before it
    assert before_the_last // smoke.checkpoint_every > smoke.keep_checkpoints > 0


def test_one_doctor_holds_a_request_long_enough_for_every_preset():
    for rehearsed in ON_JOBS:
        writer = doctor_jobs._specs(Launch(load_recipe(rehearsed), "run", "user", "id"))["writer"]
        receipt = {"held_status": 200, "held_s": float(writer.command[-1])}
        assert [name for name in ON_JOBS if not_rehearsed(receipt, load_recipe(name))] == []
    (warning,) = not_rehearsed({"held_status": 200, "held_s": 100}, load_recipe("smoke"))
    assert "hold a request for 100 s" in warning


def test_a_gateway_that_cuts_at_a_minute_serves_run5_and_not_smoke():
    seen = {"reached": True, "without_token": 401, "held_status": 504, "held_s": 60, "replace_error": None}
    seen |= {"cancel": 200, "delay_s": 3, "direct_error": "A piece got status 413", "log": "URL"}
    said = []
    assert doctor_jobs._judge_probe(seen, load_recipe("run5"), said.append) == []
    assert [line for line in said if not line.startswith("ok  ")] == [
        "Warning: transport=direct would not work here. A piece got status 413."
    ]
    (failure,) = doctor_jobs._judge_probe(seen, load_recipe("smoke"), said.append)
    assert "silent for 60 s, and the slowest rollout takes about 64" in failure


def qwen(folder, layers, hidden, intermediate, heads, cache_heads, vocabulary, tied):
    """Only the configuration of a Qwen2.5 model."""
    config = {"model_type": "qwen2", "num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocabulary}
    config |= {"intermediate_size": intermediate, "num_attention_heads": heads, "num_key_value_heads": cache_heads}
    write_json(folder / "config.json", config | {"tie_word_embeddings": tied, "max_position_embeddings": 32_768})
    return str(folder)


def test_the_sizes_that_need_no_network_are_those_of_the_configurations(tmp_path):
    published = size_of(qwen(tmp_path, 28, 1536, 8960, 12, 2, 151_936, True))
    assert published._replace(positions=4096) == size_of("Qwen/Qwen2.5-Math-1.5B")
    assert size_of(qwen(tmp_path / "small", 24, 896, 4864, 14, 2, 151_936, True)) == size_of(PRESETS["budget"]["model"])
    assert size_of(str(toy.MODEL)) == size_of("toy")


def test_a_72b_model_is_refused_on_small_gpus_and_the_advice_works(tmp_path):
    large = {"model": qwen(tmp_path, 80, 8192, 29_568, 64, 8, 152_064, False), "max_cost_usd": 5000}
    with pytest.raises(InputError, match=r"(?s)No flavor would do.*replica_flavor=l4x1 gives vLLM 20 GB"):
        plan(load_recipe("run5", replica_flavor="l4x1", **large))

    large |= {"replica_flavor": "l4x1", "gradient_checkpointing": True, "reshard_after_forward": True}
    with pytest.raises(InputError) as refusal:
        plan(load_recipe("run5", **large))
    advice = dict(map(parse_setting, re.findall(r"--set (\S+)", str(refusal.value))))
    assert advice.keys() == {"trainer_flavor", "ranks", "replica_flavor", "vllm_args"}
    assert plan(load_recipe("run5", **large | advice))["cost"]["step_s"] > 20 * 6.35


def test_time_and_cost_follow_the_model_the_length_and_the_hardware(tmp_path):
    small = qwen(tmp_path / "small", 28, 1536, 8960, 12, 2, 151_936, True)
    large = qwen(tmp_path / "large", 28, 3584, 18_944, 28, 4, 152_064, False)

    def step_s(preset="run5", **changes):
        return estimate(load_recipe(preset, **changes)).step_s

    assert step_s(model=small) == step_s() == 6.35
    assert 2 < step_s(model=large, gradient_checkpointing=True) / step_s() < 5  # it has 4.9 times the weights
    long = {"model": small, "max_tokens": 16_000, "context": 16_384}
    assert step_s("run1", **long) > 1.5 * step_s("run1")
    assert step_s() < step_s(**long) < 1.5 * step_s()  # token_budget fixes a step's tokens
    assert step_s(replica_flavor="l4x1") > 2 * step_s()
    assert step_s(model=small, expected_step_s=11) == 11
    published = {name: step_s(name) for name in ("run1", "run2")}  # the other runs whose step was published
    with mock.patch("lorakit.launch.jobs.cost.paced_by", return_value="run5"):
        assert {name: step_s(name) for name in published} == pytest.approx(published, rel=0.3)


def test_a_plan_says_what_it_could_not_check(tmp_path):
    assert "Not checked: today's prices" in describe(plan(load_recipe("run5")))
    assert "Not checked: memory" in describe(plan(load_recipe("run5", model=tmp_path)))
    assert "Not checked: the replicas' memory" in describe(plan(load_recipe("run5", vllm_args="--quantization fp8")))


def test_the_speed_of_generation_matches_the_published_one():
    run3 = load_recipe("run3")  # 128 requests in flight made 25,000 tokens a second
    assert run3.in_flight * run3.max_tokens / slowest_rollout_s(run3) == pytest.approx(25_000, rel=0.1)


@pytest.mark.parametrize("answer", ["false", "False", "true", 1, None, False, lambda _: "no"])
def test_only_true_itself_is_a_yes(answer):
    assert not _confirmer(answer, print)("Spend?")


def test_any_folder_name_makes_a_valid_and_distinct_label():
    names = [label_of(name) for name in ("run5", "my run", "my.run", "é" * 200)]
    assert names[0] == "run5" and len(set(names)) == 4
    assert all(len(name) < 80 and name.isascii() and name.replace("-", "").isalnum() for name in names)
    assert [label_of(name) for name in names] == names  # what `status` prints can be passed to `stop`


@pytest.mark.parametrize(
    ("stages", "seconds", "reason"),
    [
        ({"replica-0": "ERROR", "replica-1": "RUNNING", "trainer": "RUNNING"}, 999, None),
        ({"replica-0": "SCHEDULING", "trainer": "RUNNING"}, 800, None),
        ({"replica-0": "RUNNING", "replica-1": "SCHEDULING", "trainer": "RUNNING"}, 999, None),
        ({"replica-0": "ERROR", "replica-1": "SCHEDULING", "trainer": "RUNNING"}, 999, "replica-1 found no hardware"),
        ({"replica-0": "RUNNING", "trainer": "DELETED"}, 1, "trainer has ended"),
        ({"replica-0": "RUNNING", "trainer": "RUNNING"}, 5001, "spending cap"),
    ],
)
def test_the_watchdogs_rules(stages, seconds, reason):
    stuck = [name for name in stages if stages[name] == "SCHEDULING" and seconds > 900]
    found = reason_to_stop(stages, seconds, Namespace(poll_s=10, scheduling_timeout_s=900, timeout_s=5000), stuck)
    assert reason in found if reason else found is None


def test_waiting_for_hardware_does_not_use_up_the_cap(monkeypatch, capsys):
    """Twelve steps of run5 have a cap of 22 minutes. Here they are queued for 11."""
    clock, cancelled = SimpleNamespace(now=0), []
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)

    def jobs(*_, **__):
        stage = "CANCELED" if cancelled else "SCHEDULING" if clock.now <= 660 else "RUNNING"
        return {name: {"status": {"stage": stage}} for name in ("replica-0", "trainer")}

    monkeypatch.setattr(watchdog, "time", clock)
    monkeypatch.setattr(watchdog, "_list", jobs)
    monkeypatch.setattr(watchdog, "_cancel", lambda *_: cancelled.append(clock.now))
    watchdog.watch(Namespace(namespace="user", poll_s=10, scheduling_timeout_s=900, timeout_s=1320))
    assert cancelled == [660 + 1320 + 10] * 2 and "spending cap" in capsys.readouterr().out


@pytest.mark.slow
def test_the_printed_hf_commands_submit_the_same_jobs(hub):
    hub.executes, hub.buckets = False, {"tester/lorasync": True}
    recipe = load_recipe("smoke", replicas=1, transport="direct", vllm_args=["--chat-template", "it's $(odd); text"])
    specs = job_specs(Launch(recipe, "run", "tester", "id"), estimate(recipe))
    env = hub.env | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    secret = {"LORASYNC_RECEIVER_SECRET": "a secret"}
    for spec in specs:
        hidden = {"HF_TOKEN": hub.token} | ({} if spec.name == "watchdog" else secret)
        subprocess.run(["bash", "-c", spec.cli()], env=env | secret, check=True, capture_output=True)
        sent = hub.jobs[-1].request
        assert (sent["dockerImage"], sent["command"], sent["flavor"]) == (spec.image, spec.command, spec.flavor)
        assert (sent["labels"], sent["environment"], sent["timeoutSeconds"]) == (spec.labels, spec.env, spec.timeout_s)
        assert (sent["volumes"][0]["readOnly"], sent["secrets"]) == (not spec.writes, hidden)
        assert sent.get("expose", {}).get("ports", []) == spec.expose


def test_the_users_own_pace_is_taken_whatever_its_digits():
    for seconds in (29.9, 30, 6.35, 4.8):
        assert estimate(load_recipe("budget", expected_step_s=seconds)).step_s == seconds


def test_a_cap_that_ends_before_the_first_checkpoint_is_refused_with_two_cures():
    with pytest.raises(InputError, match=r"pays for 43 steps.*comes after 50") as refusal:
        plan(load_recipe("run1", max_cost_usd=10))
    cap, every = re.search(r"max_cost_usd to (\d+), or set checkpoint_every=(\d+)", str(refusal.value)).groups()
    assert plan(load_recipe("run1", max_cost_usd=cap))
    assert plan(load_recipe("run1", max_cost_usd=10, checkpoint_every=every))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("dataset=nope.csv", "there is no file or folder nope.csv"),
        ("reward=nope.py:score", "there is no file or folder nope.py"),
        ("group_size=1000000", "group_size"),
        *((f"{key}=1e308", key) for key in ("max_cost_usd", "expected_step_s", "step_timeout_s")),
        ("steps=" + "9" * 400, "steps"),
    ],
)
def test_what_cannot_run_has_no_plan(setting, cause):
    with pytest.raises(InputError, match=cause):
        plan(load_recipe("budget", **dict([parse_setting(setting)])))
