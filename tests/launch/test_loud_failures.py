"""Whole runs that go wrong, and go on. Most share one replica, to save its start-up."""

import asyncio
import json
import shutil
import signal
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lorakit.errors import RunError
from lorakit.launch import load_recipe, run, status
from lorakit.local import toy
from lorakit.runfolder import is_complete, read_rows
from lorasync.proxy import Proxy, ProxyConfig
from support.adapters import random_adapter
from support.commands import Command, run_arguments
from support.recount import check_report

pytestmark = pytest.mark.slow

SMALL = {"accumulation": 2, "in_flight": 8, "queue_size": 8}
FAILS_LATER = """
calls = []

def score(completions, **_):
    calls.append(1)
    if len(calls) == 12:
        return [{}["missing"]]
    return [len(c[0]["content"]) for c in completions]
"""
FLAT_AND_SLOW = """
import time
waits = [12]

def score(completions, answer, **_):
    if "=" in completions[0][0]["content"]:  # a real reply, and none of the check's
        assert answer[0] != "held out", "no key for this one"
        time.sleep(waits.pop() if waits else 0)
    return [0.1] * len(completions)
"""


@pytest.fixture(scope="module")
def small(shared_replica):
    """The recipe keys of a run with small steps, in any folder."""
    return SMALL | shared_replica | {"transport": "direct"}


async def leave_an_adapter(folder, name, recipe):
    random_adapter(folder, seed=1)
    async with Proxy(ProxyConfig(recipe.replica_urls, recipe.replica_token_env, transport="direct")) as proxy:
        assert await proxy.fleet.until(lambda: proxy.fleet.up, timeout=60)
        await proxy.broadcast.load(name, str(folder))


def test_a_run_on_a_used_replica_trains_until_its_reward_raises_and_shows_the_users_own_line(tmp_path, small):
    (tmp_path / "mine.py").write_text(FAILS_LATER)
    out, recipe = tmp_path / "run", load_recipe(reward=f"{tmp_path}/mine.py:score", gradient_checkpointing=1, **small)
    asyncio.run(leave_an_adapter(tmp_path / "earlier", "trl-policy-v1", recipe))  # the name of this run's first version
    with pytest.raises(RunError) as caught:
        run(recipe, out)
    first, *rest = str(caught.value).splitlines()
    assert "mine.py:score failed on the problem 'What is " in first
    assert rest == [
        f'  File "{tmp_path}/mine.py", line 7, in score',
        '    return [{}["missing"]]',
        "KeyError: 'missing'",
    ]
    assert read_rows(out / "metrics.jsonl")[0]["kl"] < 1e-6
    assert not (out / "final-adapter").exists() and not (out / "logs/replica-0.log").exists()


def test_a_childs_failure_is_reported_with_its_log(tmp_path, small, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")  # as in a Job, whose trainer must never fall back to the CPU
    with pytest.raises(RunError, match="trainer exited with code 1") as caught:
        run(load_recipe(**small), tmp_path)
    assert "cuda.init" in str(caught.value).partition("  | ")[2]


WAITS_IN_THE_LAST_EVALUATION = """
import os, time

def score(completions, answer, **_):
    out = os.environ["RUN_UNDER_TEST"]
    while answer[0] == "held out" and os.path.exists(f"{out}/eval.jsonl") and os.path.getsize(f"{out}/eval.jsonl"):
        if os.path.exists(f"{out}/go on"):
            break
        open(f"{out}/waiting", "w").close()
        time.sleep(0.1)
    return [len(c[0]["content"]) for c in completions]
"""


def test_a_run_that_is_interrupted_in_its_last_evaluation_is_finished_by_the_same_command(tmp_path, small, monkeypatch):
    out = tmp_path / "run"
    monkeypatch.setenv("RUN_UNDER_TEST", str(out))
    (tmp_path / "mine.py").write_text(WAITS_IN_THE_LAST_EVALUATION)
    (tmp_path / "held_out.jsonl").write_text('{"prompt": "What is 123+456?", "answer": "held out"}')
    settings = small | {"reward": f"{tmp_path}/mine.py:score", "eval_dataset": tmp_path / "held_out.jsonl", "steps": 2}
    settings["max_staleness"] = 3  # the evaluation takes one of the shared replica's slots
    with Command(tmp_path / "log", *run_arguments(out, **settings)) as command:
        command.wait_until(lambda: (out / "waiting").exists() and is_complete(out / "checkpoint-2"))
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 130 and not (out / "final-adapter").exists()

    (out / "go on").touch()
    run(load_recipe(**settings), out)
    assert is_complete(out / "final-adapter") and [row["step"] for row in read_rows(out / "eval.jsonl")] == [0, 2]
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == [1, 2]


def test_a_run_with_flat_and_slow_rewards_says_so_and_fails_with_its_last_evaluation(tmp_path):
    model, out = shutil.copytree(toy.MODEL, tmp_path / "model"), tmp_path / "run"
    (comma,) = AutoTokenizer.from_pretrained(model).encode(",")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [258, comma]}))
    (tmp_path / "mine.py").write_text(FLAT_AND_SLOW)
    (tmp_path / "held_out.jsonl").write_text('{"prompt": "What is 123+456?", "answer": "held out"}')
    own = {"model": model, "reward": f"{tmp_path}/mine.py:score", "eval_dataset": tmp_path / "held_out.jsonl"}
    said = []
    with pytest.raises(RunError, match=r"(?s)the last evaluation failed twice.*no key for this one"):
        run(load_recipe(**own, steps=9, replicas=1, context=256, **SMALL), out, say=said.append)

    said = "\n".join(said)
    assert "Nothing was learned: in each of the 18 groups" in said and "The mean reward is 0.1." in said
    assert "mine.py:score has taken over 10 s" in said
    assert is_complete(out / "checkpoint-9") and not (out / "final-adapter").exists()
    rollouts = read_rows(out / "rollouts.jsonl")
    assert rollouts and all("," not in row["completion"] and row["finish_reason"] == "stop" for row in rollouts)
    assert {row.get("completions/clipped_ratio", 0) for row in read_rows(out / "metrics.jsonl")} == {0}


UNSCORABLE_IN_STRETCHES = """
calls = []

def score(completions, **_):
    calls.append(1)
    return [None if len(calls) % 8 > 3 else len(c[0]["content"]) for c in completions]
"""


@pytest.fixture(scope="module")
def paced(tmp_path_factory, small):
    """A finished run with packed rows. Some groups have no score, and others are dropped, as none may be stale."""
    folder = tmp_path_factory.mktemp("paced")
    (folder / "mine.py").write_text(UNSCORABLE_IN_STRETCHES)
    settings = small | {"lookahead": 1, "token_budget": 512, "sync_every": 1, "max_staleness": 0}
    settings |= {"reward": f"{folder}/mine.py:score", "keep_rollouts": "all", "max_tokens": 34}  # some are cut off
    return run(load_recipe(steps=4, **settings), folder / "run"), settings


def mean_of(values):
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def assert_that_each_step_reports_its_own_rollouts(out):
    rollouts = read_rows(out / "rollouts.jsonl")
    for metrics in read_rows(out / "metrics.jsonl"):
        own = [row for row in rollouts if row["step"] == metrics["step"]]
        lengths, rewards = [row["tokens"] for row in own], [row["reward"] for row in own]
        recomputed = {
            "reward": mean_of(rewards),
            "rewards/score": mean_of(row["rewards"]["score"] for row in own),
            "reward_std": mean_of(row["reward_std"] for row in own),
            "count/rollouts": len(own),
            "count/reward": len(own) - rewards.count(None),
            "count/rewards/score": len(own) - rewards.count(None),
            "completions/mean_length": fmean(lengths),
            "completions/min_length": min(lengths),
            "completions/max_length": max(lengths),
            "completions/clipped_ratio": fmean(row["finish_reason"] == "length" for row in own),
            "sample/trained_tokens_mean": fmean(lengths),
            "batch/trained_tokens_per_step": sum(lengths),  # TRL's own count, taken where it computes the loss
            "batch/samples_per_step": len(own),
            "batch/equal_reward_frac": fmean(row["advantage"] == 0 for row in own),
        }
        assert {name: metrics[name] for name in recomputed} == pytest.approx(recomputed)
        assert {name for name in metrics if name.startswith(("reward", "completions/", "count/"))} <= recomputed.keys()


def test_the_metrics_and_the_report_say_what_the_trained_rollouts_give(paced):
    out, _ = paced
    rollouts = read_rows(out / "rollouts.jsonl")
    assert {row["finish_reason"] for row in rollouts} == {"stop", "length"}
    assert len({(row["step"], row["group"]) for row in rollouts}) > len({row["group"] for row in rollouts})
    assert_that_each_step_reports_its_own_rollouts(out)
    check_report(out)


def test_a_paced_run_loses_its_worker_and_then_goes_on_with_its_optimiser(tmp_path, paced):
    finished, settings = paced
    out = shutil.copytree(finished, tmp_path / "run")
    weights = out / "final-adapter/adapter_model.safetensors"
    earlier = weights.read_bytes()
    assert sum(row.get("sample/dropped_stale_total", 0) for row in read_rows(out / "metrics.jsonl")) > 0

    with Command(tmp_path / "log", *run_arguments(out, steps=1000, **settings)) as command:
        command.wait_until(lambda: "step    5/" in command.output)
        command.find("spawn_main").kill()
        assert command.finish() == 1
    assert "error: The rollout worker was ended by signal 9" in command.output
    assert weights.read_bytes() == earlier and is_complete(weights.parent) and status(out)[0]["stage"] == "STOPPED"

    run(load_recipe(steps=7, **settings), out)
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == list(range(1, 8))
    assert_that_each_step_reports_its_own_rollouts(out)
    gaps = {row["step"]: row["first_step/gap"] for row in read_rows(out / "metrics.jsonl") if "first_step/gap" in row}
    assert gaps.keys() == {1, 5} and max(gaps.values()) < 1e-4
    assert {int(state["step"]) for state in torch.load(out / "checkpoint-7/optimizer.pt")["state"].values()} == {7}
    assert weights.read_bytes() != earlier and status(out)[0]["stage"] == "COMPLETED"


def test_a_run_starts_from_anothers_result_and_keeps_no_weights_that_are_not_finite(tmp_path, paced, small):
    finished, _ = paced
    explosive = {"learning_rate": 1e9, "trl": {"weight_decay": 1e20}}
    recipe = load_recipe(init_adapter=finished, sync_every=1, checkpoint_every=1, **small, **explosive)
    with pytest.raises(RunError, match=r"Step \d+ left the adapter with weights that are not finite"):
        run(recipe, tmp_path)
    assert read_rows(tmp_path / "metrics.jsonl")[0]["first_step/gap"] < 1e-4
    first_served = load_file(tmp_path / ".vllm_lora/trl-policy-v1/adapter_model.safetensors")
    result = load_file(finished / "final-adapter/adapter_model.safetensors")
    assert all(torch.equal(first_served[name], tensor) for name, tensor in result.items())
    published_or_saved = [load_file(file) for file in tmp_path.rglob("adapter_model.safetensors")]
    assert all(tensor.isfinite().all() for adapter in published_or_saved for tensor in adapter.values())
