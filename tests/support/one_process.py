"""The real trainer, rollout loop and engine of a prepared run, joined in this process with no server between."""

import asyncio
import queue
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from trl.experimental.async_grpo import async_grpo_trainer as trl

from lorakit.launch.prepare import prepare
from lorakit.task.replies import load_tokenizer
from lorakit.train import compat, rollouts, trainer
from lorakit.train.parsing import chat_of
from lorakit.train.worker_process import Pace


def build(recipe, out, say=lambda _: None):
    """The trainer as `lorasync run` builds it, with an adapter that has an effect, and its rollout loop."""
    prepare(recipe, out, say)
    chat = chat_of(recipe, *load_tokenizer(recipe.model_source))
    shared = ["samples_queue", "metrics_queue", "model_version_value", "heartbeat_value", "failed_event"]
    worker = SimpleNamespace(shared=dict.fromkeys([*shared, "exception_info_queue"]), ours={"pace": Pace(limit=10**6)})
    with _trl_as_it_was(), mock.patch.object(trl.AsyncGRPOTrainer, "_init_lora_sync", return_value=True):
        built = trainer.build_trainer(out, out, "http://127.0.0.1:1", None, worker, chat)
    for name, weight in built.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    built.current_gradient_accumulation_steps = recipe.accumulation
    unused = dict.fromkeys(["rollout_buffer", "heartbeat_value", "failed_event", "exception_info_queue"])
    live = {"model_version_value": SimpleNamespace(value=1), "metrics_queue": queue.Queue()}
    return built, rollouts.Loop(**built.rollout_worker._loop_kwargs, **worker.ours, **unused, **live)


@contextmanager
def _trl_as_it_was():
    names = ["create_model_from_path", "AsyncRolloutWorker", "VLLMClient"]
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
