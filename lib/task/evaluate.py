"""Samples and grades answers in this process, with no server: for held-out scores and for filtering a set."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from .data import Problem, prompt_ids
from .reward import BoxedReward, score


class Answer(NamedTuple):
    text: str
    correct: bool


def load_policy(model: str | Path, adapter: str | Path | None = None) -> tuple[Any, Any]:
    """A model in float32, with the adapter if one is named, and its tokenizer."""
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter is not None:
        policy = PeftModel.from_pretrained(policy, adapter)
    return policy.eval(), AutoTokenizer.from_pretrained(model)


def merge_adapter(model: str | Path, adapter: str | Path, out: str | Path) -> None:
    """Save the model with the adapter added into its weights. In float32: bfloat16 would round a small update away."""
    policy, tokenizer = load_policy(model, adapter)
    policy.merge_and_unload().save_pretrained(out)
    tokenizer.save_pretrained(out)


def sample_answers(
    policy: Any,
    tokenizer: Any,
    problems: Sequence[Problem],
    *,
    samples: int = 1,
    max_tokens: int = 48,
    seed: int = 0,
    batch_size: int = 256,
    temperature: float = 1.0,
    reward: Callable[..., Any] | None = None,
) -> list[list[Answer]]:
    """For each problem, `samples` answers. One is correct if the reward, by default the boxed one, is at least 0.5."""
    torch.manual_seed(seed)
    reward = reward or BoxedReward(max_tokens, tokenizer.eos_token_id)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # As the replicas sample, whatever the model's own defaults are.
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    prompts = [ids for problem in problems for ids in [prompt_ids(tokenizer, problem)] * samples]
    replies = []
    for start in range(0, len(prompts), batch_size):
        batch = {"input_ids": prompts[start : start + batch_size]}
        batch = tokenizer.pad(batch, padding_side="left", return_tensors="pt").to(policy.device)
        output = policy.generate(**batch, max_new_tokens=max_tokens, pad_token_id=tokenizer.eos_token_id, **sampling)
        for ids in output[:, batch["input_ids"].shape[1] :].tolist():
            replies.append(ids[: ids.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in ids else ids)
    groups = []
    for number, problem in enumerate(problems):
        group = replies[number * samples : (number + 1) * samples]
        texts = tokenizer.batch_decode(group, skip_special_tokens=True)
        rewards = score(reward, problem, texts, group)
        groups.append([Answer(text, bool((value or 0) >= 0.5)) for text, value in zip(texts, rewards, strict=True)])
    return groups


def pass_rates(policy: Any, tokenizer: Any, problems: Sequence[Problem], **sampling: Any) -> list[float]:
    """The share of right answers for each problem. Takes the options of `sample_answers`."""
    groups = sample_answers(policy, tokenizer, problems, **sampling)
    return [sum(answer.correct for answer in group) / len(group) for group in groups]
