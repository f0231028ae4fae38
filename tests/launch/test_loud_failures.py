"""Whole runs that go wrong, or go on after an old release. Most share one replica, to save its start-up."""

import asyncio
import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lorakit.analysis import write_report
from lorakit.errors import RunError
from lorakit.launch import evaluate_run, load_recipe, run, services, status
from lorakit.local import toy
from lorakit.recipe import Recipe, changed
from lorakit.runfolder import is_complete, read_rows, read_run
from lorasync.proxy import Proxy, ProxyConfig
from support import ROOT
from support.adapters import random_adapter
from support.commands import Command, run_arguments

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


def test_flat_rewards_a_slow_reward_and_a_failed_evaluation_are_warnings_and_any_stop_token_ends_a_reply(tmp_path):
    model, out = shutil.copytree(toy.MODEL, tmp_path / "model"), tmp_path / "run"
    (comma,) = AutoTokenizer.from_pretrained(model).encode(",")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [258, comma]}))
    (tmp_path / "mine.py").write_text(FLAT_AND_SLOW)
    (tmp_path / "held_out.jsonl").write_text('{"prompt": "What is 123+456?", "answer": "held out"}')
    own = {"model": model, "reward": f"{tmp_path}/mine.py:score", "eval_dataset": tmp_path / "held_out.jsonl"}
    said = []
    run(load_recipe(**own, steps=9, replicas=1, context=256, **SMALL), out, say=said.append)

    said = "\n".join(said)
    assert "For 8 steps every group has had equal rewards" in said and "The mean reward is 0.1." in said
    assert "mine.py:score has taken over 10 s on one group" in said
    assert "The evaluation of step 9 failed" in said and "no key for this one" in said
    assert is_complete(out / "final-adapter") and not read_rows(out / "eval.jsonl")
    assert "has not been scored" in (out / "final-adapter/README.md").read_text()
    rollouts = read_rows(out / "rollouts.jsonl")
    assert rollouts and all("," not in row["completion"] and row["finish_reason"] == "stop" for row in rollouts)
    assert {row.get("completions/clipped_ratio", 0) for row in read_rows(out / "metrics.jsonl")} == {0}


def test_a_whole_run_of_format_1_opens_resumes_and_trains_no_extra_step(tmp_path, small, wheel, monkeypatch):
    """Its trainer is the wheel's `python -m lorasync.train.script`, as earlier releases named it."""
    monkeypatch.setattr(services, "PACKAGE", "lorasync")
    monkeypatch.setenv("PYTHONPATH", str(wheel.site))
    out = shutil.copytree(ROOT / "tests/stored/format-1-whole", tmp_path / "run")
    recipe, said = Recipe(**read_run(out)["recipe"]), []
    run(recipe, out, say=said.append)
    assert said == ["This run has already finished. To go on, raise steps."] and "4 steps" in write_report(out).text
    scored = evaluate_run(out, "toy", adapters=["final-adapter"], eval_temperature=0)
    assert scored[0]["problems"] == 256 and 0.3 < scored[0]["reward"] < 0.7

    recipe, before = changed(recipe, small), read_rows(out / "metrics.jsonl")
    weights = (out / "final-adapter/adapter_model.safetensors").read_bytes()
    shutil.rmtree(out / "final-adapter")
    run(recipe, out)
    assert read_rows(out / "metrics.jsonl") == before
    assert (out / "final-adapter/adapter_model.safetensors").read_bytes() == weights

    for name in ("final-adapter", "checkpoint-4"):
        shutil.rmtree(out / name)
    run(recipe, out, say=said.append)
    after = read_rows(out / "metrics.jsonl")
    assert "Resuming from checkpoint-2." in said and is_complete(out / "final-adapter")
    assert after[:2] == before[:2] and [row["step"] for row in after] == [1, 2, 3, 4]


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
    settings["reward"] = f"{folder}/mine.py:score"
    return run(load_recipe(steps=4, **settings), folder / "run"), settings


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
    complaint = f"error: The rollout worker, which runs reward={settings['reward']}, was ended by signal 9"
    assert complaint in command.output
    assert weights.read_bytes() == earlier and is_complete(weights.parent) and status(out)[0]["stage"] == "STOPPED"

    run(load_recipe(steps=7, **settings), out)
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == list(range(1, 8))
    assert {int(state["step"]) for state in torch.load(out / "checkpoint-7/optimizer.pt")["state"].values()} == {7}
    assert weights.read_bytes() != earlier and status(out)[0]["stage"] == "COMPLETED"


def test_a_run_starts_from_anothers_result_and_keeps_no_weights_that_are_not_finite(tmp_path, paced, small):
    finished, _ = paced
    recipe = load_recipe(init_adapter=finished, learning_rate=1e30, sync_every=1, checkpoint_every=1, **small)
    with pytest.raises(RunError, match=r"Step \d+ left the adapter with weights that are not finite"):
        run(recipe, tmp_path)
    first_served = load_file(tmp_path / ".vllm_lora/trl-policy-v1/adapter_model.safetensors")
    result = load_file(finished / "final-adapter/adapter_model.safetensors")
    assert all(torch.equal(first_served[name], tensor) for name, tensor in result.items())
    published_or_saved = [load_file(file) for file in tmp_path.rglob("adapter_model.safetensors")]
    assert all(tensor.isfinite().all() for adapter in published_or_saved for tensor in adapter.values())
