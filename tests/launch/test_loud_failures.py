"""Whole runs that go wrong, or go on after an old release. They share one replica, to save its start-up."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lorakit.analysis import write_report
from lorakit.errors import RunError, Stopped
from lorakit.launch import evaluate_run, load_recipe, replicas, run, status, stop
from lorakit.launch.services import TOKEN_ENV
from lorakit.local import toy
from lorakit.recipe import Recipe, changed
from lorakit.runfolder import is_complete, read_rows, read_run
from support import ROOT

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
def shared(tmp_path_factory):
    with replicas(load_recipe(replicas=1), tmp_path_factory.mktemp("bucket")) as started:
        yield {"replica_urls": started.gateways, "replica_token_env": TOKEN_ENV}


def test_a_reward_that_raises_in_mid_run_shows_the_users_own_line(tmp_path, shared):
    (tmp_path / "mine.py").write_text(FAILS_LATER)
    with pytest.raises(RunError) as caught:
        run(load_recipe(reward=f"{tmp_path}/mine.py:score", **SMALL, **shared), tmp_path / "run")
    first, *rest = str(caught.value).splitlines()
    assert "mine.py:score failed on the problem 'What is " in first
    assert rest == [
        f'  File "{tmp_path}/mine.py", line 7, in score',
        '    return [{}["missing"]]',
        "KeyError: 'missing'",
    ]
    assert read_rows(tmp_path / "run/metrics.jsonl") and not (tmp_path / "run/final-adapter").exists()


def test_weights_that_are_not_finite_are_neither_published_nor_saved(tmp_path, shared):
    recipe = load_recipe(learning_rate=1e30, sync_every=1, checkpoint_every=1, **SMALL, **shared)
    with pytest.raises(RunError, match=r"Step \d+ left the adapter with weights that are not finite"):
        run(recipe, tmp_path)
    saved = [load_file(file) for file in tmp_path.rglob("adapter_model.safetensors")]
    assert saved and all(tensor.isfinite().all() for adapter in saved for tensor in adapter.values())


def test_stop_ends_a_run_of_this_very_process_and_nothing_else(tmp_path, shared):
    with pytest.raises(Stopped):
        run(load_recipe(steps=10_000, **SMALL, **shared), tmp_path, on_step=lambda _: stop(tmp_path))
    assert stop(tmp_path) == 0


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


def test_a_whole_run_of_format_1_opens_resumes_and_trains_no_extra_step(tmp_path, shared):
    out = shutil.copytree(ROOT / "tests/stored/format-1-whole", tmp_path / "run")
    recipe, said = Recipe(**read_run(out)["recipe"]), []
    run(recipe, out, say=said.append)
    assert said == ["This run has already finished. To go on, raise steps."] and "4 steps" in write_report(out).text
    scored = evaluate_run(out, "toy", adapters=["final-adapter"], eval_temperature=0)
    assert scored[0]["problems"] == 256 and 0.3 < scored[0]["reward"] < 0.7

    recipe, before = changed(recipe, shared), read_rows(out / "metrics.jsonl")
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


def test_a_paced_run_goes_on_with_its_optimiser_and_another_starts_from_its_result(tmp_path, shared):
    """Its rows are packed, some groups have no score, and with no staleness allowed others are dropped."""
    (tmp_path / "mine.py").write_text(UNSCORABLE_IN_STRETCHES)
    paced = {"lookahead": 1, "token_budget": 512, "sync_every": 1, "max_staleness": 0}
    recipe = load_recipe(reward=f"{tmp_path}/mine.py:score", steps=4, **paced, **SMALL, **shared)
    out = run(recipe, tmp_path / "run")
    weights = out / "final-adapter/adapter_model.safetensors"
    earlier = weights.read_bytes()
    assert sum(row.get("sample/dropped_stale_total", 0) for row in read_rows(out / "metrics.jsonl")) > 0

    with pytest.raises(Stopped):
        run(changed(recipe, {"steps": 10_000}), out, on_step=lambda row: row["step"] > 4 and stop(out))
    assert weights.read_bytes() == earlier and is_complete(weights.parent) and status(out)[0]["stage"] == "STOPPED"
    run(changed(recipe, {"steps": 7}), out)
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == list(range(1, 8))
    assert {int(state["step"]) for state in torch.load(out / "checkpoint-7/optimizer.pt")["state"].values()} == {7}
    assert weights.read_bytes() != earlier and status(out)[0]["stage"] == "COMPLETED"

    other = run(load_recipe(init_adapter=out, steps=1, **SMALL, **shared), tmp_path / "other")
    first_served = load_file(other / ".vllm_lora/trl-policy-v1/adapter_model.safetensors")
    assert all(torch.equal(first_served[name], tensor) for name, tensor in load_file(weights).items())
