"""Samples and grades answers in this process, with no server: for held-out scores and for filtering a set."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from .data import Problem, prompt_ids
from .replies import reply_text, stop_tokens, until_stop
from .reward import BoxedReward, score
from .scores import Try


class Answer(NamedTuple):
    """A reply, and whether it solved its problem."""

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
    sizes = {"samples": samples, "max_tokens": max_tokens, "batch_size": batch_size}
    groups = sample_tries(policy, tokenizer, problems, seed=seed, temperature=temperature, reward=reward, **sizes)
    return [[Answer(one.completion, one.solved) for one in group] for group in groups]


def sample_tries(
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
) -> list[list[Try]]:
    """`sample_answers`, with all that `scores.summarise` needs. A temperature of 0 is greedy."""
    torch.manual_seed(seed)
    stops = stop_tokens(tokenizer, policy.generation_config)
    reward = reward or BoxedReward(max_tokens, stops)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # As the replicas sample, whatever the model's own defaults are.
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    ending = {"max_new_tokens": max_tokens, "eos_token_id": list(stops), "pad_token_id": stops[0]}
    settings = {"do_sample": False, "repetition_penalty": 1.0} | sampling | ending
    prompts = [ids for problem in problems for ids in [prompt_ids(tokenizer, problem)] * samples]
    replies = []
    for start in range(0, len(prompts), batch_size):
        batch = {"input_ids": prompts[start : start + batch_size]}
        batch = tokenizer.pad(batch, padding_side="left", return_tensors="pt").to(policy.device)
        output = policy.generate(**batch, **settings)
        replies += [until_stop(ids, stops) for ids in output[:, batch["input_ids"].shape[1] :].tolist()]
    groups = []
    for number, problem in enumerate(problems):
        group = replies[number * samples : (number + 1) * samples]
        texts = [reply_text(tokenizer, ids, stops) for ids in group]
        graded = zip(texts, score(reward, problem, texts, group), group, strict=True)
        groups.append(
            [Try(text, value, len(ids), "stop" if ids[-1] in stops else "length") for text, value, ids in graded]
        )
    return groups


def pass_rates(policy: Any, tokenizer: Any, problems: Sequence[Problem], **sampling: Any) -> list[float]:
    """The share of right answers for each problem. Takes the options of `sample_answers`."""
    groups = sample_answers(policy, tokenizer, problems, **sampling)
    return [sum(answer.correct for answer in group) / len(group) for group in groups]
