import asyncio
import json
import os
from pathlib import Path

import pytest

from lorakit.analysis import diagnose, load_run
from lorakit.launch import evaluate_run, load_recipe, run
from lorakit.launch.services import TOKEN_ENV
from lorakit.local import toy
from lorakit.runfolder import is_complete, read_rows
from lorasync.proxy import Proxy, ProxyConfig
from support.adapters import random_adapter
from support.commands import Command, run_arguments

pytestmark = pytest.mark.vllm


def test_the_tool_toy_trains_on_a_real_replica_in_bfloat16_with_direct_delivery(tmp_path, lean_vllm):
    settings = {"engine": "vllm", "replicas": 1, "steps": 4, "accumulation": 4, "keep_rollouts": "all"}
    settings["vllm_args"] = "--dtype bfloat16"
    (tmp_path / "held_out.jsonl").write_text('{"prompt": "What is 123*456?", "answer": "56088"}')
    out = run(load_recipe("tools", eval_dataset=tmp_path / "held_out.jsonl", **settings), tmp_path / "run")
    rows, rollouts = read_rows(out / "metrics.jsonl"), read_rows(out / "rollouts.jsonl")
    assert len(rows) == 4 and 1e-4 < rows[0]["first_step/gap"] < rows[0]["first_step/limit"] / 3
    assert {len(row["turns"]) for row in rollouts if row["reward"]} == {2}
    assert [row["step"] for row in read_rows(out / "eval.jsonl")] == [0, 4]


async def test_trl_1_20_trains_through_the_proxy(vllm_fleet, vllm_bucket, tmp_path):
    """With TRL's own pause and sync. test_readme_script.py has the background sync."""
    out = vllm_bucket / "stock"
    async with Proxy(ProxyConfig(vllm_fleet.gateways, TOKEN_ENV, sync="pause")) as proxy:
        program = [os.environ["LORASYNC_VLLM_PYTHON"], "-P", str(Path(__file__).with_name("trl_1_20.py"))]
        arguments = [toy.MODEL, toy.TRAIN, proxy.url, out]
        with Command(tmp_path / "log", *arguments, program=program, env={"OMP_NUM_THREADS": "1"}) as command:
            assert await asyncio.to_thread(command.finish) == 0, command.output
    assert "/metrics" not in command.output  # it warns when it cannot size its concurrency from them
    history = json.loads((out / "checkpoint-8/trainer_state.json").read_text())["log_history"]
    assert len(history) == 8 and history[0]["sampling/sampling_logp_difference/mean"] < 1e-3
    assert diagnose(load_run(out)).missing == []
    published = [event["name"] for event in proxy.records.events if event["event"] == "published"]
    pauses = sum(event["event"] == "pause" for event in proxy.records.events)
    assert published[-1] == "trl-policy-v9" and pauses == len(published) == 9
    assert all(proxy.records.counts["cached_tokens", replica] for replica in (0, 1))


async def test_the_policy_check_finds_a_real_replica_that_serves_the_base_model(vllm_fleet, vllm_bucket):
    random_adapter(vllm_bucket / "adapter", 1)
    vllm_fleet.inject(1, {"kind": "base_model", "path": "/v1/completions"})
    async with Proxy(ProxyConfig(vllm_fleet.gateways, TOKEN_ENV, load_timeout_s=30)) as proxy:
        assert await proxy.fleet.until(lambda: len(proxy.fleet.up) == 2, timeout=60)
        version = await proxy.broadcast.load("sabotaged", str(vllm_bucket / "adapter"))
        assert [version.copies[replica].state for replica in proxy.fleet.replicas] == ["serving", "barred"], [
            copy.probe for copy in version.copies.values()
        ]
    vllm_fleet.inject(1)


def test_a_run_on_two_real_replicas_finishes_although_one_is_killed(vllm_fleet, vllm_bucket, tmp_path):
    """Keep it last, since the fleet stays one short."""
    out = vllm_bucket / "killed"
    settings = {"steps": 24, "sync_every": 2, "accumulation": 4, "in_flight": 32, "queue_size": 16}
    settings |= {"replica_urls": ",".join(vllm_fleet.gateways), "replica_token_env": TOKEN_ENV}
    settings["max_staleness"] = 3  # the evaluation takes one of the fleet's slots
    (tmp_path / "held_out.jsonl").write_text("".join(toy.HELD_OUT.read_text().splitlines(keepends=True)[:32]))
    settings |= {"eval_dataset": tmp_path / "held_out.jsonl", "eval_every": 12, "eval_temperature": 0, "lookahead": 2}
    with Command(tmp_path / "log", *run_arguments(out, **settings)) as command:
        command.wait_until(lambda: len({row["replica"] for row in read_rows(out / "routing.jsonl")}) == 2, every=0.5)
        command.wait_until(lambda: "step  3/" in command.output)
        vllm_fleet.kill(1)
        assert command.finish() == 0, command.output
    assert is_complete(out / "final-adapter")
    rows, events = read_rows(out / "metrics.jsonl"), read_rows(out / "sync.jsonl")
    assert len(rows) == 24 and rows[0]["kl"] < 1e-5 and rows[0]["first_step/gap"] < 1e-3
    assert {event["replica"] for event in events if event["event"] == "down"} == {1}
    assert not [event for event in events if event["event"] in ("barred", "failed")]
    assert any(row["cached_tokens"] for row in read_rows(out / "routing.jsonl"))
    evaluations = read_rows(out / "eval.jsonl")
    assert [row["step"] for row in evaluations] == [0, 12, 24]
    in_process = evaluate_run(out, adapters=["base", "final-adapter"])
    for served, own in zip(evaluations[::2], in_process, strict=True):  # greedy, so only rounding can part them
        assert served["reward"] == pytest.approx(own["reward"], abs=2.01 / 32)
