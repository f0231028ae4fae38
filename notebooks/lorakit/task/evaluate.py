"""Samples and grades answers in this process, with no server: for held-out scores and for filtering a set."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..recipe import Recipe
from ..trl_fields import SAMPLING
from .chat import Chat, Conversation, Turn
from .data import Problem
from .replies import stop_tokens, until_stop
from .reward import BoxedReward
from .scores import Try, grade
from .tools import Toolbox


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
    sizes: dict[str, Any] = {"samples": samples, "max_tokens": max_tokens, "batch_size": batch_size}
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
    chat: Chat | None = None,
    toolbox: Toolbox | None = None,
    sampling: Mapping[str, Any] | None = None,
) -> list[list[Try]]:
    """`sample_answers`, with all that `scores.summarise` needs. A temperature of 0 is greedy.

    The last three are a recipe's template settings, its tools, and what its `[trl]` table changes about sampling.
    """
    torch.manual_seed(seed)
    chat = chat or Chat(tokenizer, stop_tokens(tokenizer, policy.generation_config))
    toolbox = toolbox or Toolbox(Recipe())
    reward = reward or BoxedReward(max_tokens, chat.stops)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # As the replicas sample, whatever the model's own defaults are.
    settings = SAMPLING | dict(sampling or {})
    if temperature:
        settings |= {"do_sample": True, "temperature": temperature, "top_k": max(0, settings["top_k"])}
    else:
        settings = {"do_sample": False, "repetition_penalty": settings["repetition_penalty"]}
    settings |= {"max_new_tokens": max_tokens, "eos_token_id": list(chat.stops), "pad_token_id": chat.stops[0]}

    def take_a_turn(talks: list[Conversation]) -> None:
        prompts: Any = [talk.next_prompt for talk in talks]
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(policy.device)
        replies = policy.generate(**batch, **settings)[:, batch["input_ids"].shape[1] :].tolist()
        for talk, prompt, reply in zip(talks, prompts, replies, strict=True):
            talk.add(Turn(prompt, until_stop(reply, chat.stops)))

    repeated = [problem for problem in problems for _ in range(samples)]
    talks: list[Conversation] = []
    with _event_loop() as wait_for_all:
        for start in range(0, len(repeated), batch_size):
            batch = [toolbox.begin(chat, problem) for problem in repeated[start : start + batch_size]]
            while unfinished := [talk for talk in batch if talk.next_prompt]:
                take_a_turn(unfinished)
                wait_for_all(talk.call_tools() for talk in unfinished)
            wait_for_all(map(toolbox.end, batch))
            talks += batch
    return [grade(reward, problem, talks[n * samples : (n + 1) * samples]) for n, problem in enumerate(problems)]


@contextlib.contextmanager
def _event_loop() -> Iterator[Callable[[Iterable[Awaitable[None]]], None]]:
    """For tools. It is on a thread, since a notebook's own thread already has one."""

    async def together(work: Iterable[Awaitable[None]]) -> None:
        await asyncio.gather(*work)

    runner = asyncio.Runner()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield lambda work: thread.submit(runner.run, together(work)).result()
        finally:
            thread.submit(runner.close)


def pass_rates(policy: Any, tokenizer: Any, problems: Sequence[Problem], **sampling: Any) -> list[float]:
    """The share of right answers for each problem. Takes the options of `sample_answers`."""
    groups = sample_answers(policy, tokenizer, problems, **sampling)
    return [sum(answer.correct for answer in group) / len(group) for group in groups]
