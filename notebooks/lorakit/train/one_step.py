"""The real trainer, for one step on made-up samples. It needs no server and no worker."""

import queue
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from trl.experimental.async_grpo.async_grpo_trainer import validate_lora_for_vllm_sync
from trl.experimental.async_grpo.async_rollout_worker import RolloutSample

from ..recipe import Recipe
from .samples import Label, Origin
from .trainer import Trainer


class OneStepTrainer(Trainer):
    """Its adapter has an effect from the start. It writes into `folder`."""

    def __init__(self, recipe: Recipe, tokenizer: Any, folder: Path) -> None:
        idle = dict.fromkeys(("start", "stop", "check_health"), lambda *_: None)
        worker = SimpleNamespace(rollout_buffer=queue.Queue(), metrics_queue=queue.Queue(), **idle)
        super().__init__(recipe, tokenizer, worker, folder, folder, "http://127.0.0.1", None)
        for name, weight in self.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.05)

    def step_on(self, samples: list[list[int]]) -> tuple[list[torch.Tensor], float]:
        """Train on one packed row of the recipe's `micro_batch` samples, which must come longest first.

        Returns each sample's log-probabilities from its second token on, and the norm of the gradient.
        """
        for ids in samples * 2:  # the loader reads a micro-batch ahead
            self.rollout_queue.put(_as_a_rollout(ids))
        self.train()
        logprobs = self._logprobs.split([len(ids) - 1 for ids in samples])
        return list(logprobs), self.state.log_history[0]["grad_norm"]

    def observe(self, logprobs: torch.Tensor, sampled_logprobs: torch.Tensor, replicas: torch.Tensor) -> None:
        self._logprobs = logprobs

    def _init_lora_sync(self, model: Any) -> bool:
        validate_lora_for_vllm_sync(model)
        return True

    def _sync_weight(self) -> None:
        pass


def _as_a_rollout(ids: list[int]) -> RolloutSample:
    row = {"group": 0, "reward": 1.0, "rewards": {}, "reward_std": 1.0, "advantage": 1.0}
    row |= {"tokens": len(ids) - 1, "finish_reason": "stop"}
    return RolloutSample(
        prompt=[],
        completion=[],
        input_ids=ids,
        completion_mask=[0] + [1] * (len(ids) - 1),
        old_log_probs=[0.0] * len(ids),  # so every ratio is under 1, and none is clipped
        advantage=1.0,
        model_version=0,
        group_id=0,
        metrics=Label(Origin(None, 0), row),
    )
