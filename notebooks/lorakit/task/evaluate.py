"""Samples and grades answers in this process, with no server: for held-out scores and for filtering a set."""

import asyncio
import itertools
import queue
import shutil
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from .. import runfolder
from ..errors import InputError
from ..recipe import Recipe
from ..trl_fields import for_generate
from .calls import _background_loop
from .chat import Chat, Conversation, Turn
from .data import Problem
from .replies import stop_tokens, until_stop
from .reward import BoxedReward
from .scores import Try, _grade_in_time, grade
from .tools import Toolbox


class Answer(NamedTuple):
    """A reply, and whether it solved its problem."""

    text: str
    correct: bool


def load_policy(model: str | Path, adapter: str | Path | None = None, revision: str | None = None) -> tuple[Any, Any]:
    """A model in float32, with the adapter if one is named, and its tokenizer, with the adapter's template if any."""
    revision = revision or _revision_trained_on(model, adapter)
    policy = AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model, revision=revision)
    if adapter is not None:
        policy = PeftModel.from_pretrained(policy, adapter, torch_device="cpu")  # or PEFT would go through a GPU
        if template := cached_file(adapter, "chat_template.jinja", _raise_exceptions_for_missing_entries=False):
            tokenizer.chat_template = Path(template).read_text(encoding="utf-8")
    return policy.eval(), tokenizer


def merge_adapter(model: str | Path, adapter: str | Path, out: str | Path) -> None:
    """Save the model with the adapter added into its weights. In float32: bfloat16 would round a small update away.

    `out` is a new or empty folder, or one that this function wrote and nobody has changed since.
    """
    out = Path(out)
    is_an_earlier_merge = (out / "config.json").exists() and out.resolve() != Path(model).resolve()
    holds_something = out.is_file() or (out.exists() and any(out.iterdir()))
    if holds_something and not (is_an_earlier_merge and runfolder.is_untouched(out)):
        raise InputError(f"{out} already holds files, which the merged model would overwrite. Choose a new folder.")
    policy, tokenizer = load_policy(model, adapter)
    staged = out.with_name(f".{out.name}.tmp")  # an interrupt leaves nothing that the next call would refuse
    shutil.rmtree(staged, ignore_errors=True)
    policy.merge_and_unload().save_pretrained(staged)
    tokenizer.save_pretrained(staged)
    runfolder.seal(staged)
    shutil.rmtree(out, ignore_errors=True)
    staged.rename(out)


def _revision_trained_on(model: str | Path, adapter: str | Path | None) -> str | None:
    """An adapter that still lies in its run is loaded on the very commit that it was trained on."""
    run = runfolder.RunFolder(Path(adapter or "").resolve().parent)
    if adapter is None or not run.exists or run.about["recipe"]["model"] != str(model):
        return None
    return run.about.get("model_revision")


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
    solved_by: str = "",
    on_group: Callable[[Problem, list[Try]], object] | None = None,
) -> list[list[Try]]:
    """`sample_answers`, with all that `scores.summarise` needs. A temperature of 0 is greedy.

    `chat`, `toolbox` and `sampling` are a recipe's template settings, its tools, and what its `[trl]` table changes
    about sampling. `on_group` hears of each problem as soon as it is graded.
    """
    torch.manual_seed(seed)
    chat = chat or Chat(tokenizer, stop_tokens(tokenizer, policy.generation_config))
    toolbox = toolbox or Toolbox(Recipe())
    reward = reward or BoxedReward(max_tokens, chat.stops)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = for_generate(temperature, sampling or {})
    settings |= {"max_new_tokens": max_tokens, "eos_token_id": list(chat.stops), "pad_token_id": chat.stops[0]}

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(policy.device)
        replies = policy.generate(**batch, **settings)[:, batch["input_ids"].shape[1] :].tolist()
        return [until_stop(reply, chat.stops) for reply in replies]

    repeated = [problem for problem in problems for _ in range(samples)]
    batches = (repeated[start : start + batch_size] for start in range(0, len(repeated), batch_size))
    played = (talk for batch in batches for talk in _play_together(toolbox, chat, batch, generate))
    groups = []
    for problem in problems:
        talks = list(itertools.islice(played, samples))
        if hasattr(reward, "label"):  # a recipe's, which runs as in training
            groups.append(_start(_grade_in_time(reward, problem, talks, solved_by)).result())
        else:
            groups.append(grade(reward, problem, talks))
        if on_group:
            on_group(problem, groups[-1])
    return groups


def _play_together(toolbox: Toolbox, chat: Chat, problems: list[Problem], generate: Any) -> list[Conversation]:
    """The rollouts are played in the background. This thread, which Ctrl-C can reach, generates for all at once."""
    news: queue.SimpleQueue[tuple[int, list[int], Future[Turn]] | None] = queue.SimpleQueue()

    def ask(number: int, prompt: list[int]) -> Awaitable[Turn]:
        reply: Future[Turn] = Future()
        news.put((number, prompt, reply))
        return asyncio.wrap_future(reply)

    plays = [_start(toolbox._play(chat, problem, partial(ask, number))) for number, problem in enumerate(problems)]
    for play in plays:
        play.add_done_callback(lambda _: news.put(None))
    unfinished = len(plays)
    while requests := sorted(filter(None, (news.get() for _ in range(unfinished)))):  # each asks again, or ends
        unfinished = len(requests)
        for (_, prompt, reply), ids in zip(requests, generate([prompt for _, prompt, _ in requests]), strict=True):
            reply.set_result(Turn(prompt, ids))
    return [play.result() for play in plays]


def _start(work: Coroutine[Any, Any, Any]) -> Future[Any]:
    """On another thread, since a notebook's own already has an event loop."""
    return asyncio.run_coroutine_threadsafe(work, _background_loop("rollouts"))


def pass_rates(policy: Any, tokenizer: Any, problems: Sequence[Problem], **sampling: Any) -> list[float]:
    """The share of right answers for each problem. Takes the options of `sample_answers`."""
    groups = sample_answers(policy, tokenizer, problems, **sampling)
    return [sum(answer.correct for answer in group) / len(group) for group in groups]
