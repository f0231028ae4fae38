"""Tries a miniature of a model, with random weights: one real training step, and a few replies from the engine.

Both must give each token the probability that the model's own forward pass gives it. As a program, it reads the
arguments of `find_fault` as JSON and writes its result to the file that it is given.
"""

import contextlib
import copy
import json
import random
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from ..local.engine.core import Engine, EngineConfig, Request
from ..local.engine.sampling import Sampling
from ..recipe import Recipe
from ..train.compat import save_adapter
from ..train.model import architecture_of
from ..train.one_step import OneStepTrainer
from . import miniature

TOLERANCE = 5e-3  # in a log-probability, with float32 on both sides
_MOST_WEIGHTS = 160_000_000
_REPLY_TOKENS = 6


def find_fault(config: miniature.Config, settings: dict[str, Any]) -> dict[str, str] | None:
    """`config` is narrowed already, and `settings` are recipe keys. None means that all is well.

    A fault has the `part` that failed (miniature, trainer, share_prompts or engine), and a `text` that says how.
    """
    fault = _try(config, settings)
    if fault and fault["part"] == "trainer" and settings["share_prompts"]:
        unshared = _try(config, settings | {"share_prompts": False, "engine": "vllm"})
        return unshared or fault | {"part": "share_prompts"}
    return fault


def _try(config: miniature.Config, settings: dict[str, Any]) -> dict[str, str] | None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = settings | {"steps": 1, "micro_batch": 3, "accumulation": 1}
        settings |= {"max_tokens": 8, "context": miniature.CONTEXT}
        recipe = Recipe(model=str(folder / "model"), **settings)
        part = "miniature"
        try:
            model = random_model(config)
            model.save_pretrained(recipe.model)
            part = "trainer"
            trainer = OneStepTrainer(recipe, _save_a_tokenizer(folder / "tokenizer"), folder)
            save_adapter(trainer, str(folder / "adapter"))
            reference = PeftModel.from_pretrained(model, folder / "adapter").eval()
            _take_a_step(trainer, reference)
            part = "engine"
            if recipe.engine == "embedded":
                _sample(recipe, folder, reference)
        except _Mismatch as error:
            return {"part": part, "text": str(error)}
        except Exception as error:
            return {"part": part, "text": f"it raises {type(error).__name__}: {textwrap.shorten(str(error), 200)}"}
    return None


class _Mismatch(Exception):
    pass


def _compare(logprobs: torch.Tensor, wanted: torch.Tensor, where: str = "") -> None:
    error = (logprobs - wanted).abs().max().item()
    if not error <= TOLERANCE:
        raise _Mismatch(f"its log-probabilities are off by up to {error:.2g}{where}")


def random_model(config: miniature.Config) -> Any:
    """The same at every call. It has fewer layers than the configuration, if they hold every kind of module."""
    with torch.device("meta"):
        skeleton = _build(config)
        with contextlib.suppress(Exception):  # some configurations name their layers by number
            short = miniature.shortened(config)
            short_skeleton = _build(short)
            if set(map(type, short_skeleton.modules())) == set(map(type, skeleton.modules())):
                config, skeleton = short, short_skeleton
    if skeleton.num_parameters() > _MOST_WEIGHTS:
        raise ValueError(f"The miniature still has {skeleton.num_parameters():,} weights.")

    torch.manual_seed(0)
    model = _build(config).eval()
    for name, weight in model.named_parameters():
        # transformers starts with weights so small that every token is as likely as any other, whatever goes wrong.
        if weight.ndim > 1 and "norm" not in name:
            torch.nn.init.normal_(weight, std=max(weight.shape[-2:]) ** -0.5)
    if not _logprobs(model, _prompts()[0]).isfinite().all():
        raise ValueError("The miniature's probabilities are not finite.")
    return model


def _build(values: miniature.Config) -> Any:
    """With eager attention, which is each model's own code."""
    config = AutoConfig.for_model(**copy.deepcopy(values))  # transformers takes the values apart
    architecture = architecture_of(config)
    build = getattr(architecture, "from_config", None) or architecture._from_config
    return build(config, attn_implementation="eager", dtype=torch.float32)


def _prompts() -> list[list[int]]:
    """Longest first, and longer than a miniature's window. Two begin alike, for more than a block of the cache."""
    tokens = random.Random(0).choices(range(10, 250), k=60)
    return [tokens[:24], tokens[:18] + tokens[30:34], tokens[40:52]]


@torch.no_grad()
def _logprobs(model: Any, ids: list[int]) -> torch.Tensor:
    """Of each token but the first."""
    row = torch.tensor([ids])
    logits = model(input_ids=row, use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, row[0, 1:, None])[:, 0]


def _save_a_tokenizer(folder: Path) -> Any:
    """The trainer and the engine each want one, though no text is read here."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"end": 0}, "end")), eos_token="end")
    tokenizer.save_pretrained(folder)
    GenerationConfig().save_pretrained(folder)
    return tokenizer


def _take_a_step(trainer: OneStepTrainer, reference: Any) -> None:
    samples = _prompts()
    logprobs, gradient = trainer.step_on(samples)
    wanted = [_logprobs(reference, ids) for ids in samples]
    _compare(logprobs[0], wanted[0])
    _compare(torch.cat(logprobs), torch.cat(wanted), " after the first of the samples that TRL packs into a row")
    if not gradient > 0:
        raise _Mismatch("its adapter gets no gradient")


def _sample(recipe: Recipe, folder: Path, reference: Any) -> None:
    sizes: dict[str, Any] = {"max_model_len": recipe.context, "num_gpu_blocks_override": 16}
    engine = Engine(EngineConfig(recipe.model, tokenizer=str(folder / "tokenizer"), **sizes))
    adapter = engine.load("trial", str(folder / "adapter"))
    requests = [Request(prompt, Sampling(_REPLY_TOKENS, ignore_eos=True), adapter) for prompt in _prompts()]
    engine.generate(*requests)
    for request in requests:
        logprobs = [each[token] for token, each in zip(request.output, request.logprobs, strict=True)]
        _compare(torch.tensor(logprobs), _logprobs(reference, request.tokens)[-_REPLY_TOKENS:])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(find_fault(**json.load(sys.stdin))))
