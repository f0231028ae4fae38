"""Runs a recipe's model in this process, for `try`, `filter` and `eval`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from ..errors import InputError
from ..local.engine.core import Engine, EngineConfig, Request
from ..local.engine.sampling import Sampling
from ..recipe import Recipe
from ..task.sampling import GenerateAll, through_generate
from ..threads import Threads
from ..torch_quirks import avoid_cudnn_attention
from .services import engine_settings


def sampler(
    recipe: Recipe, model: str, adapter: Path | None, stops: tuple[int, ...]
) -> contextlib.AbstractContextManager[GenerateAll]:
    """The engine that training uses. A recipe for vLLM may need more than that can do, so it gets transformers."""
    is_for_vllm = recipe.engine == "vllm" or recipe.replica_urls
    return (_transformers if is_for_vllm else _engine)(recipe, model, adapter, stops)


@contextlib.contextmanager
def _engine(recipe: Recipe, model: str, adapter: Path | None, stops: tuple[int, ...]) -> Iterator[GenerateAll]:
    sizes = {"max_model_len": recipe.context, "max_lora_rank": recipe.rank, **engine_settings(recipe)}
    engine = Engine(EngineConfig(model, recipe.model_revision, seed=recipe.seed, **sizes))
    changes = {key: value for key, value in recipe.sampling.items() if value is not None}
    settings = Sampling(recipe.max_tokens, recipe.temperature, stop_token_ids=stops, **changes)

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        longest = max(map(len, prompts))
        if longest + recipe.max_tokens > recipe.context:
            raise InputError(
                f"A prompt of {longest:,} tokens and max_tokens={recipe.max_tokens} do not fit in "
                f"context={recipe.context}. Shorten the prompt, or raise context."
            )
        requests = [Request(prompt, settings, loaded) for prompt in prompts]
        engine.generate(*requests)
        return [request.output for request in requests]

    try:
        try:
            loaded = engine.load("adapter", str(adapter)) if adapter else None
        except ValueError as error:
            raise InputError(f"{adapter} cannot be used with {model}: {error}") from None
        yield generate
    finally:
        engine.close()


@contextlib.contextmanager
def _transformers(recipe: Recipe, model: str, adapter: Path | None, stops: tuple[int, ...]) -> Iterator[GenerateAll]:
    from ..task.evaluate import load_policy  # PEFT takes a second to import

    avoid_cudnn_attention()
    threads = Threads()
    policy, _ = load_policy(model, adapter, recipe.model_revision)
    policy.get_input_embeddings().register_forward_pre_hook(lambda *_: threads.adjust())
    settings = recipe.model_dump(include={"max_tokens", "temperature", "seed"})
    try:
        yield through_generate(policy.to(recipe.device), stops, sampling=recipe.sampling, **settings)
    finally:
        threads.restore()
        if recipe.device != "cpu":  # a notebook goes on to start a run, which needs the card's memory
            policy.to("meta")
            torch.get_device_module(recipe.device).empty_cache()
