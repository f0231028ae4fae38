"""Remakes the toy task: pre-trains the base model, then filters a training set as the sanity set was filtered."""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

from ...task.data import save_problems
from ...task.evaluate import pass_rates
from . import MODEL, sums

SAMPLES = 40  # answers a problem, as for the sanity set
Chat = list[dict[str, Any]]


def fit(model: Any, tokenizer: Any, steps: int, next_chats: Callable[[], list[Chat]], **rendering: Any) -> Any:
    """`rendering` goes to the chat template."""
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98), weight_decay=0.05)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    progress = trange(steps, desc="pre-training", mininterval=5)
    for _ in progress:
        loss = model(**_batch(tokenizer, next_chats(), rendering)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item(), refresh=False)
    return model.eval()


def _batch(tokenizer: Any, chats: list[Chat], rendering: dict[str, Any]) -> dict[str, torch.Tensor]:
    ids = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", **rendering)["input_ids"]
    opening = tokenizer.encode("<|im_start|>assistant\n", return_tensors="pt")[0]
    after_opening = (ids.unfold(1, len(opening), 1) == opening).all(2)[:, :-1]
    labels = torch.full_like(ids, -100)
    for row, place in after_opening.nonzero().tolist():  # only the model's own turns are learned
        start = place + len(opening)
        end = ids[row].tolist().index(tokenizer.eos_token_id, start) + 1
        labels[row, start:end] = ids[row, start:end]
    return {"input_ids": ids, "labels": labels}


def _worked_example(rng: random.Random) -> Chat:
    a, b = sums.draw("pretrain", rng)
    reply = {"role": "assistant", "content": sums.careless_working(a, b, rng) + "<|im_end|>"}  # and nothing after it
    return [*sums.problem(a, b)["prompt"], reply]


def make(out: Path, seed: int = 0, steps: int = 2500, candidates: int = 1024) -> None:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    # A token a byte, and ChatML with a default system prompt, like Qwen2.5-Math's. That fills three 16-token blocks;
    # the sum is in the fourth.
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = AutoConfig.from_pretrained(MODEL)  # heads of 32, the smallest that vLLM serves
    model = AutoModelForCausalLM.from_config(config)
    fit(model, tokenizer, steps, lambda: [_worked_example(rng) for _ in range(32)], continue_final_message=True)
    model.save_pretrained(out / "model")
    tokenizer.save_pretrained(out / "model")

    problems = sums.distinct_problems("train", candidates, rng)
    rates = pass_rates(model, tokenizer, problems, samples=SAMPLES, seed=seed)
    kept = [{**p, "pass_rate": rate} for p, rate in zip(problems, rates, strict=True) if 0.2 <= rate <= 0.8]
    save_problems(kept, out / "train.jsonl")
    save_problems(sums.distinct_problems("held_out", 256, rng), out / "held_out.jsonl")
    solved = Counter(round(rate * SAMPLES) for rate in rates)
    summary = {"seed": seed, "steps": steps, "candidates": candidates, "kept": len(kept)}
    histogram = {"candidates_by_right_answers": [solved[right] for right in range(SAMPLES + 1)]}
    (out / "made.json").write_text(json.dumps(summary | histogram) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--candidates", type=int, default=1024)
    make(**vars(parser.parse_args()))
