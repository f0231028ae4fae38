"""On the same rollouts, one step of ours has the gradient of TRL's synchronous trainer."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from lorakit.launch import load_recipe
from lorakit.local.engine.core import Engine, EngineConfig, Request
from lorakit.local.engine.sampling import Sampling
from lorakit.task.chat import Turn
from support import bare_trainer, one_process

GROUP = 4
LEVERS = {"share_prompts": True, "skip_zero_advantages": True}


def gradient_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def ours(trainer, samples, size):
    trainer.model.zero_grad()
    trainer.current_gradient_accumulation_steps = len(samples) // size
    for start in range(0, len(samples), size):
        trainer.training_step(trainer.model, one_process.micro_batch(trainer, samples[start : start + size]), None)
    return gradient_of(trainer.model)


def synchronous(recipe, weights, samples, folder):
    """It computes its own advantages, from the same replies and rewards."""
    starts = [sample.completion_mask.index(1) for sample in samples]
    rollouts = {
        "prompt_ids": [sample.input_ids[:start] for sample, start in zip(samples, starts, strict=True)],
        "completion_ids": [sample.input_ids[start:] for sample, start in zip(samples, starts, strict=True)],
        "logprobs": None,
    }
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "max_steps": 1}
    trainer = GRPOTrainer(
        model=recipe.model_source,
        args=GRPOConfig(str(folder), per_device_train_batch_size=len(samples), num_generations=GROUP, **plain),
        reward_funcs=lambda **_: [sample.metrics["reward"] for sample in samples],
        train_dataset=Dataset.from_dict({"prompt": ["?"] * 4}),
        peft_config=LoraConfig(r=1, lora_alpha=2, target_modules="all-linear", task_type="CAUSAL_LM"),
        rollout_func=lambda prompts, trainer: dict(rollouts),
    )
    trainer.model.load_state_dict(weights)
    trainer.current_gradient_accumulation_steps = 1
    trainer.training_step(trainer.model, [{"prompt": "?"}] * len(samples), None)
    return gradient_of(trainer.model)


@pytest.mark.parametrize("levers", [{}, LEVERS], ids=["plain", "with less work"])
def test_one_step_has_the_synchronous_trainers_gradient(levers, tmp_path):
    recipe = load_recipe(group_size=GROUP, **levers)
    trainer, loop = one_process.build(recipe, tmp_path / "run")
    engine = Engine(EngineConfig(recipe.model_source))
    adapter = engine.load("v1", one_process.save_adapter(trainer, tmp_path / "v1"))

    def take_turn(prompt):
        engine.generate(request := Request(prompt, Sampling(max_tokens=recipe.max_tokens), adapter))
        return Turn(prompt, request.output, [next(iter(each.values())) for each in request.logprobs])

    samples = [sample for group in range(4) for sample in one_process.samples_of_a_group(loop, take_turn, group)]
    for sample in samples[:GROUP]:  # a group with nothing to teach
        sample.advantage = sample.metrics["reward"] = 0.0
    assert 0 < sum(sample.advantage == 0 for sample in samples) < len(samples)
    theirs = synchronous(recipe, trainer.model.state_dict(), samples, tmp_path / "theirs")
    # It divides a group's rewards by their sample deviation, and the async trainer by the population's.
    scale = (GROUP / (GROUP - 1)) ** 0.5
    assert bare_trainer.relative_error(ours(trainer, samples, len(samples)), scale * theirs) < 2e-3
    # Several micro-batches are each divided by their own count of tokens, which turns the gradient a little.
    assert 0.9 < torch.cosine_similarity(ours(trainer, samples, 1), theirs, dim=0) < 1 - 1e-6
