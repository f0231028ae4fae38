"""Remakes the toy task: pre-trains the base model, then filters a training set as the sanity set was filtered."""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tqdm import trange
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, get_cosine_schedule_with_warmup

from ...task.data import prompt_ids, save_problems
from ...task.evaluate import pass_rates
from . import MODEL, sums

SAMPLES = 40  # answers a problem, as for the sanity set

# ChatML with a default system prompt, like Qwen2.5-Math's. It fills three 16-token blocks; the sum is in the fourth.
CHAT_TEMPLATE = (MODEL / "chat_template.jinja").read_text()


def byte_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|pad|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=CHAT_TEMPLATE
    )


def pretrain(tokenizer: Any, steps: int, rng: random.Random) -> Any:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=3,  # heads of 32, the smallest that vLLM serves
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return fit(LlamaForCausalLM(config), steps, lambda: _batch(tokenizer, rng))


def fit(model: Any, steps: int, next_batch: Callable[[], dict[str, torch.Tensor]]) -> Any:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98), weight_decay=0.05)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    progress = trange(steps, desc="pre-training", mininterval=5)
    for _ in progress:
        loss = model(**next_batch()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item(), refresh=False)
    return model.eval()


def _batch(tokenizer: Any, rng: random.Random, size: int = 32) -> dict[str, torch.Tensor]:
    rows = []
    for a, b in (sums.draw("pretrain", rng) for _ in range(size)):
        prompt = prompt_ids(tokenizer, sums.problem(a, b))
        rows.append(torch.tensor(prompt + tokenizer.encode(sums.careless_working(a, b, rng) + tokenizer.eos_token)))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=tokenizer.pad_token_id)
    labels = ids.masked_fill(ids == tokenizer.pad_token_id, -100)
    labels[:, : len(prompt)] = -100  # every prompt has the same length
    return {"input_ids": ids, "labels": labels}


def make(out: Path, seed: int = 0, steps: int = 2500, candidates: int = 1024) -> None:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    tokenizer = byte_tokenizer()
    model = pretrain(tokenizer, steps, rng)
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
