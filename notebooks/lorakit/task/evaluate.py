"""For notebooks and scripts: loads a model with its adapter, and samples and grades its answers with no server."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from .. import runfolder
from ..recipe import Recipe
from . import model_folder
from .chat import Chat
from .data import Problem
from .replies import stop_tokens
from .reward import BoxedReward
from .reward_calls import as_numbers
from .rewards import columns_for, try_of
from .sampling import play_groups, through_generate
from .scores import Try
from .task import Task


class Answer(NamedTuple):
    """A reply, and whether it solved its problem."""

    text: str
    correct: bool


def load_policy(
    model: str | Path,
    adapter: str | Path | None = None,
    revision: str | None = None,
) -> tuple[Any, Any]:
    """A model in float32, with the adapter if one is named, and its tokenizer, with the adapter's template if any."""
    revision = revision or _revision_trained_on(model, adapter)
    policy = AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model, revision=revision)
    if adapter is not None:
        # Unless it is told the device, PEFT goes through a GPU.
        policy = PeftModel.from_pretrained(policy, adapter, torch_device="cpu")
        template = cached_file(adapter, "chat_template.jinja", _raise_exceptions_for_missing_entries=False)
        if template:
            tokenizer.chat_template = Path(template).read_text(encoding="utf-8")
    return policy.eval(), tokenizer


def merge_adapter(model: str | Path, adapter: str | Path, out: str | Path) -> None:
    """Save the model with the adapter added into its weights. In float32: bfloat16 would round a small update away.

    `out` is a new or empty folder, or one that this function wrote and nobody has changed since.
    For a model that also prompts and samples as its run did, use `lorakit.launch.export`.
    """
    with model_folder.replacing(Path(out), model) as new:
        revision = _revision_trained_on(model, adapter)
        policy, tokenizer = load_policy(model, adapter, revision)
        model_folder.write_model(policy, model_folder.base_folder(model, revision), new)
        model_folder.write_template(tokenizer.chat_template, new)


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
    """For each problem, `samples` answers.

    One is correct if the reward, by default the boxed one, is at least 0.5.
    """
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
) -> list[list[Try]]:
    """`sample_answers`, with all that `scores.summarise` needs. A temperature of 0 is greedy.

    `reward` is a function in this process, and is called as TRL would call it.
    """
    chat = Chat(tokenizer, stop_tokens(tokenizer, policy.generation_config))
    reward = reward or BoxedReward(max_tokens, chat.stops)
    generate = through_generate(
        policy, chat.stops, max_tokens=max_tokens, temperature=temperature, seed=seed, sampling={}
    )
    groups = []
    with Task(Recipe(), chat) as task:
        for problem, talks in play_groups(task, generate, problems, samples, batch_size):
            columns = columns_for(problem, talks)
            del columns["completion_texts"]
            values = as_numbers(reward(**columns), len(talks))
            groups.append(list(map(try_of, talks, values, values)))
    return groups


def pass_rates(
    policy: Any,
    tokenizer: Any,
    problems: Sequence[Problem],
    **sampling: Any,
) -> list[float]:
    """The share of right answers for each problem. Takes the options of `sample_answers`."""
    groups = sample_answers(policy, tokenizer, problems, **sampling)
    return [sum(answer.correct for answer in group) / len(group) for group in groups]
