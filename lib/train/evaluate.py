"""Samples and grades answers in this process, with no server: for held-out scores and for filtering a set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from .data import Problem, prompt_ids
from .reward import BoxedReward, is_correct


class Answer(NamedTuple):
    text: str
    correct: bool


def load_policy(model: str | Path, adapter: str | Path | None = None) -> tuple[Any, Any]:
    """A model in float32, with the adapter if one is named, and its tokenizer."""
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter is not None:
        policy = PeftModel.from_pretrained(policy, adapter)
    return policy.eval(), AutoTokenizer.from_pretrained(model)


def sample_answers(
    policy: Any,
    tokenizer: Any,
    problems: Sequence[Problem],
    *,
    samples: int = 1,
    max_tokens: int = 48,
    seed: int = 0,
    batch_size: int = 256,
) -> list[list[Answer]]:
    """For each problem, `samples` answers at temperature 1, graded by the training reward."""
    torch.manual_seed(seed)
    reward = BoxedReward(max_tokens, tokenizer.eos_token_id)
    work = [(ids, p["answer"]) for p in problems for ids in [prompt_ids(tokenizer, p)] * samples]
    answers = []
    for start in range(0, len(work), batch_size):
        prompts, golds = zip(*work[start : start + batch_size], strict=True)
        batch = tokenizer.pad({"input_ids": list(prompts)}, padding_side="left", return_tensors="pt")
        output = policy.generate(
            **batch.to(policy.device), max_new_tokens=max_tokens, do_sample=True, temperature=1.0, top_k=0, top_p=1.0
        )
        for ids, gold in zip(output[:, batch["input_ids"].shape[1] :].tolist(), golds, strict=True):
            if tokenizer.eos_token_id in ids:
                ids = ids[: ids.index(tokenizer.eos_token_id) + 1]
            text = tokenizer.decode(ids, skip_special_tokens=True)
            answers.append(Answer(text, reward.finished(ids) and is_correct(text, gold)))
    return [answers[start : start + samples] for start in range(0, len(answers), samples)]


def pass_rates(policy: Any, tokenizer: Any, problems: Sequence[Problem], **sampling: int) -> list[float]:
    """The share of right answers for each problem. Takes the options of `sample_answers`."""
    groups = sample_answers(policy, tokenizer, problems, **sampling)
    return [sum(answer.correct for answer in group) / len(group) for group in groups]
