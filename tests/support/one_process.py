"""The real trainer, rollout loop and engine of a prepared run, joined in this process with no server between."""

import asyncio
import itertools
import queue
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from trl.experimental.async_grpo import async_grpo_trainer as trl

from lorakit.launch.prepare import prepare
from lorakit.local.engine.core import Engine, EngineConfig, Request
from lorakit.local.engine.sampling import Sampling
from lorakit.task.chat import Turn
from lorakit.task.replies import load_tokenizer
from lorakit.train import compat, rollouts
from lorakit.train.assembly import build_trainer
from lorakit.train.parsing import chat_of
from lorakit.train.worker import Pace


def build(recipe, out, say=lambda _: None):
    """The trainer as `lorasync run` builds it, with an adapter that has an effect, and its rollout loop."""
    prepare(recipe, out, say)
    chat = chat_of(recipe, *load_tokenizer(recipe.model_source))
    idle = dict.fromkeys(["start", "stop", "check_health"], lambda *_: None)
    queues = {"rollout_buffer": queue.Queue(), "metrics_queue": queue.Queue()}
    worker = SimpleNamespace(settings={}, pace=Pace(limit=10**6), **queues, **idle)
    with trl_as_it_was(), mock.patch.object(trl.AsyncGRPOTrainer, "_init_lora_sync", return_value=True):
        built = build_trainer(out, out, "http://127.0.0.1:1", None, worker, chat)
    for name, weight in built.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    built.current_gradient_accumulation_steps = recipe.accumulation
    unused = dict.fromkeys(["heartbeat_value", "failed_event", "exception_info_queue"])
    version = SimpleNamespace(value=1)
    return built, rollouts.Loop(**worker.settings, pace=worker.pace, model_version_value=version, **queues, **unused)


@contextmanager
def trl_as_it_was():
    names = ["create_model_from_path", "patch_chunked_lm_head", "AsyncRolloutWorker", "VLLMClient"]
    with mock.patch.multiple(trl, **{name: getattr(trl, name) for name in names}):
        yield


def samples_of_a_group(loop, take_turn, group_id=0):
    """What the worker would queue for the trainer, if `take_turn(prompt_ids)` were the replica."""

    async def turn(prompt):
        return take_turn(prompt)

    async def play_and_score():
        played = [await loop._generate_one(None, {}, [], group_id) for _ in range(loop.num_generations)]
        completions, ids, sequences, calls, failures, _ = map(list, zip(*played, strict=True))
        prompts = [None] * len(played)
        group = rollouts.trl.RolloutGroup(
            prompts, {}, completions, ids, sequences, calls, failures, 1, group_id, [], []
        )
        return await loop._score_group(group)

    loop._take_turn = turn
    return asyncio.run(play_and_score())


def micro_batch(built, samples):
    fields = ("input_ids", "completion_mask", "old_log_probs", "advantage", "group_id", "metrics")
    rows = [[{field: getattr(sample, field) for field in fields} for sample in samples]]
    loader = built.get_train_dataloader()
    return getattr(loader, "base_dataloader", loader).collate_fn([rows])


def save_adapter(built, folder):
    compat.save_adapter(built, str(folder))
    return str(folder)


def engine_as_replica(recipe, adapter_folder, **engine_settings):
    """A `take_turn` that samples as the recipe says. With no folder it serves the base model."""
    settings = {"model": recipe.model_source, "logprobs_mode": "processed_logprobs", "num_gpu_blocks_override": 1}
    engine = Engine(EngineConfig(max_model_len=recipe.context, **settings | engine_settings))
    adapter = adapter_folder and engine.load("v1", adapter_folder)

    def take_turn(prompt):
        engine.generate(
            request := Request(prompt, Sampling(recipe.max_tokens, recipe.temperature, **recipe.sampling), adapter)
        )
        return Turn(prompt, request.output, [next(iter(each.values())) for each in request.logprobs], 0, 1)

    return take_turn


def train(built, loop, take_turn, groups=range(10**6)):
    """The whole of `trainer.train`, on rollouts that are made as it asks for them. Nothing is synced."""
    scored = (samples_of_a_group(loop, take_turn, group) for group in groups)
    samples = itertools.chain.from_iterable(scored)
    built.rollout_queue = SimpleNamespace(get=lambda timeout: next(samples), qsize=lambda: 0)
    built.model_version = 1
    with mock.patch.object(built, "_sync_weight_lora", lambda started: (started,) * 3):
        built.train()
    return [row for row in built.state.log_history if "loss" in row]
