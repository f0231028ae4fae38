"""The trainer as Jobs configure it, on two CPU ranks: FSDP2, bfloat16, sharded checkpoints."""

import asyncio
import contextlib
import json
import sys

import pytest
import torch
from accelerate.commands import launch
from accelerate.utils.launch import prepare_multi_gpu_env
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

from lorakit import runfolder
from lorakit.launch import load_recipe
from lorakit.launch.jobs.specs import accelerate_config
from lorakit.launch.prepare import begin_attempt, prepare
from lorakit.launch.services import flags
from lorakit.local import toy
from lorakit.task.evaluate import load_policy
from lorasync.proxy import Proxy, ProxyConfig
from support import ROOT
from support.commands import Command

SMALL = dict(ranks=2, group_size=2, accumulation=2, sync_every=1, checkpoint_every=2, in_flight=16)
PLAIN = dict(steps=2, sync="pause", gradient_checkpointing=True, reshard_after_forward=True)
FAST = dict(steps=4, sync="background", fast_step=True, skip_zero_advantages=True, token_budget=512)


async def attempt(recipe, out):
    run = runfolder.RunFolder(out)
    run.update(recipe=recipe.model_dump())
    checkpoint = begin_attempt(run, print)
    config = out / f"accelerate-{recipe.steps}.json"
    config.write_text(json.dumps(accelerate_config(recipe)))
    args = launch.launch_command_parser().parse_args(["--config_file", str(config), "--module", "script"])
    env = prepare_multi_gpu_env(launch._validate_launch_command(args)[0])  # what `accelerate launch` gives a rank
    env |= {"WORLD_SIZE": str(recipe.ranks), "RENDEZVOUS": config.with_suffix(".store").as_uri()}
    env |= {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    program = [sys.executable, "-P", str(ROOT / "tests/support/fsdp_on_cpu.py")]
    sync = recipe.sync.replace("background", "overlap")
    async with Proxy(ProxyConfig(recipe.replica_urls, recipe.replica_token_env, sync=sync)) as proxy:
        arguments = flags(out=out, records=out, server=proxy.url, resume=checkpoint)
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank in map(str, range(recipe.ranks)):
                own = env | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(stack.enter_context(Command(out / f"log-{rank}", *arguments, program=program, env=own)))
            for rank in ranks:
                assert await asyncio.to_thread(rank.finish) == 0, "\n".join(rank.output for rank in ranks)


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
async def test_two_sharded_ranks_train_publish_and_resume(shared_replica, shared_bucket):
    out, plain = shared_bucket / "sharded", load_recipe(**SMALL, **PLAIN, **shared_replica)
    published, final = out / ".vllm_lora", out / runfolder.FINAL
    prepare(plain, out)
    await attempt(plain, out)
    assert runfolder.last_checkpoint(out) == out / "checkpoint-2"
    await attempt(load_recipe(**SMALL, **FAST, **shared_replica), out)

    halfway = adapter(out / "checkpoint-2")
    assert_same(adapter(published / "trl-policy-v3"), halfway)
    assert_same(adapter(published / "trl-policy-a2-v4"), halfway)
    for rank in (0, 1):
        saved, resumed = (torch.load(out / f"{moment}-2-rank{rank}.pt") for moment in ("saved", "began"))
        assert_same(resumed, saved)
        assert all(shard["step"] == 2 for shard in saved) and any(shard["exp_avg"].any() for shard in saved)
        assert sum(not shard["weight"].numel() for shard in saved) == rank * len(saved) // 2  # lora_A has one row

    assert runfolder.is_complete(final) and runfolder.last_checkpoint(out) == out / "checkpoint-4"
    for folder in (
        published / "trl-policy-a2-v5",
        out / "checkpoint-4",
        final,
    ):  # the first is the background publisher's
        assert_same(get_peft_model_state_dict(load_policy(toy.MODEL, folder)[0]), adapter(folder))
    assert_same(adapter(final), adapter(out / "checkpoint-4"))
    assert all((new != halfway[name]).float().mean() > 0.9 for name, new in adapter(final).items())  # in both shards
    rows = runfolder.read_rows(out / runfolder.METRICS)
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert all(row["first_step/gap"] < row["first_step/limit"] / 3 for row in rows[::2])  # in bfloat16, and resumed
    assert all(row["kl"] < 1e-3 for row in rows) and any(row["batch/skipped_token_frac"] for row in rows[2:])
