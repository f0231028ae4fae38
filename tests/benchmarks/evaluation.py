"""What evaluating every 20 steps adds to the steps' time, and whether its scores are PEFT's own.

A real replica competes with the trainer for this machine's cores. A simulated one stands for a replica elsewhere.
"""

import argparse
import asyncio
import math
import random
import re
import tempfile
from pathlib import Path
from statistics import mean

import torch
from aiohttp import web

from lorakit.launch import evaluate_run, load_recipe, replicas, run
from lorakit.launch.services import TOKEN_ENV
from lorakit.local import toy
from lorakit.local.toy.sums import careless_working
from lorakit.runfolder import read_rows
from lorakit.task.evaluate import load_policy
from support.adapters import logprobs_of
from support.fake_replica import FakeReplica, on_a_thread
from support.results import save

EVALUATING = {"eval_dataset": "toy", "eval_every": 20, "eval_samples": 1}
REPLY_S = 0.3
SUM = re.compile(r"(\d+)\+(\d+)")


class Elsewhere(FakeReplica):
    """Sleeps, and then answers with a line of the kind that the toy was taught from."""

    def __init__(self):
        super().__init__(model="toy", max_loras=8)
        self.toy, self.tokenizer = load_policy(toy.MODEL)
        self.rng = random.Random(0)
        self.training_sums = set(SUM.findall(toy.TRAIN.read_text()))

    async def complete(self, request, body):
        if body["max_tokens"] == 1:  # the proxy asks whether this replica works
            return await super().complete(request, body)
        terms = SUM.search(self.tokenizer.decode(body["prompt"])).groups()
        text = careless_working(*map(int, terms), self.rng)
        ids = [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
        await asyncio.sleep(REPLY_S)
        self.tokens += len(ids)
        # The trainer checks the first step's probabilities. The others are made up, since true ones take CPU time.
        may_be_checked = re.search(r"-v1\b", body["model"]) and terms in self.training_sums
        logprobs = logprobs_of(self.toy, body["prompt"], ids) if may_be_checked else [-0.05] * len(ids)
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": "stop"}
        return web.json_response({"model": body["model"], "choices": [choice]})


def quiet(_):
    pass


def steps_s(out, **settings):
    rows = read_rows(run(load_recipe(checkpoint_every=20, **settings), out, say=quiet) / "metrics.jsonl")
    return round(rows[-1]["time"] - rows[0]["time"], 2)


def cost(folder, seeds, **fleet):
    times = {"without": [], "with": []}
    for seed in range(seeds):
        times["without"].append(steps_s(folder / f"without-{seed}", seed=seed, **fleet))
        times["with"].append(steps_s(folder / f"with-{seed}", seed=seed, **fleet, **EVALUATING))
        assert len(read_rows(folder / f"with-{seed}/eval.jsonl")) == 4
        print(times, flush=True)
    return {"steps_s": times, "added_share": round(mean(times["with"]) / mean(times["without"]) - 1, 3)}


def agreement(out, seed):
    served = read_rows(out / "eval.jsonl")
    adapters = ["base", *(f"checkpoint-{row['step']}" for row in served[1:])]
    in_process = evaluate_run(out, adapters=adapters, say=quiet, seed=seed)
    return [
        {
            "step": ours["step"],
            "replicas": round(ours["reward"], 4),
            "peft": round(theirs["reward"], 4),
            "standard_errors_apart": round(
                (ours["reward"] - theirs["reward"]) / math.hypot(ours["reward_se"], theirs["reward_se"]), 2
            ),
        }
        for ours, theirs in zip(served, in_process, strict=True)
    ]


def real(folder, seeds=2):
    with replicas(load_recipe(replicas=1, **EVALUATING), folder) as fleet:
        figures = cost(folder, seeds, replica_urls=fleet.gateways, replica_token_env=TOKEN_ENV)
    return figures | {"scores": [row for seed in range(seeds) for row in agreement(folder / f"with-{seed}", seed)]}


def simulated(folder, seeds=3):
    torch.set_num_threads(1)
    with on_a_thread(Elsewhere()) as replica:
        return cost(folder, seeds, replica_urls=[replica.url], policy_check=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replica", choices=["real", "simulated"])
    replica = parser.parse_args().replica
    with tempfile.TemporaryDirectory() as folder:
        save(f"evaluation-{replica}", {"real": real, "simulated": simulated}[replica](Path(folder)))
