"""Remakes the second toy: products that the model cannot work out, and careless examples of using a tool for them."""

import argparse
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ...task.data import Problem, save_problems
from . import FOLDERS, MODEL, sums
from .__main__ import Chat, fit
from .calculator import multiply

GUESSES = 0.35
REPEATS_THE_FIRST_NUMBER = 0.35
FORGETS_THE_BOX = 0.1

_SHIPPED = FOLDERS["toy-tools"] / "model"
# ChatML with a short form for calls. Qwen's takes 771 tokens of a byte each before the question.
CHAT_TEMPLATE = (_SHIPPED / "chat_template.jinja").read_text()
RESPONSE_TEMPLATE = json.loads((_SHIPPED / "tokenizer_config.json").read_text())["response_template"]


def problem(a: int, b: int) -> Problem:
    return {"prompt": [{"role": "user", "content": f"What is {a}*{b}?"}], "answer": str(a * b)}


def careless_reply(a: int, b: int, rng: random.Random) -> Chat:
    """A guess, or a call and then its result, with the slips above."""
    if rng.random() < GUESSES:
        return [{"role": "assistant", "content": f"I guess \\boxed{{{(a // 100) * (b // 100) * 10_000}}}"}]
    arguments = {"a": a, "b": a if rng.random() < REPEATS_THE_FIRST_NUMBER else b}
    call = {"type": "function", "function": {"name": "multiply", "arguments": arguments}}
    result = multiply(**arguments)
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(result)},
        {"role": "assistant", "content": f"so {result}" if rng.random() < FORGETS_THE_BOX else f"\\boxed{{{result}}}"},
    ]


def _chats(rng: random.Random, size: int = 16) -> list[Chat]:
    pairs = [sums.draw("pretrain", rng) for _ in range(size)]
    return [problem(a, b)["prompt"] + careless_reply(a, b, rng) for a, b in pairs]


def make(out: Path, seed: int = 0, steps: int = 1500) -> None:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    first_toy = AutoModelForCausalLM.from_pretrained(MODEL)  # it can already copy digits
    fit(first_toy, tokenizer, steps, lambda: _chats(rng), tools=[multiply]).save_pretrained(out / "model")
    tokenizer.save_pretrained(out / "model")
    save_problems([problem(*pair) for pair in sums.distinct_pairs("train", 512, rng)], out / "train.jsonl")
    save_problems([problem(*pair) for pair in sums.distinct_pairs("held_out", 128, rng)], out / "held_out.jsonl")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1500)
    make(**vars(parser.parse_args()))
