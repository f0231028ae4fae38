"""Refuses a model that would fail, or be trained wrongly, before anything starts. Reads no weights.

No list says which architectures work. `model_trial` measures a miniature of the model, and a pass is remembered.
"""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from .. import runfolder, toys
from ..errors import InputError, ending
from ..recipe import Recipe, suggestion
from ..task.layers import adaptable_layers
from ..task.replies import load_tokenizer
from ..train.targets import IGNORED_BY_VLLM
from . import miniature

_KIT = Path(__file__).parents[1]
_CODE_ON_TRIAL = ("train/*.py", "local/engine/*.py", "products.py", "launch/miniature.py", "launch/model_trial.py")
_PACKAGES_ON_TRIAL = ("torch", "transformers", "peft", "trl")
_SETTINGS_ON_TRIAL = {"share_prompts", "skip_zero_advantages", "gradient_checkpointing"}


def checked_tokenizer(recipe: Recipe) -> tuple[Any, tuple[int, ...]]:
    """The model's tokenizer and its stop tokens."""
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file

    try:
        config = AutoConfig.from_pretrained(recipe.model_source, revision=recipe.model_revision)
        tokenizer, stops = load_tokenizer(recipe.model_source, recipe.model_revision)
    except (OSError, ValueError) as error:
        with contextlib.suppress(OSError):
            if find_adapter_config_file(recipe.model) or Path(recipe.model, runfolder.FINAL).is_dir():
                cure = "Give it as init_adapter, with its base model as model."
                raise InputError(f"model={recipe.model} is an adapter. {cure}") from None
        raise InputError(f"model={recipe.model} is neither a model folder nor a Hub model in reach: {error}") from error
    if not tokenizer.chat_template:
        raise InputError(
            f"model={recipe.model} has no chat template, so nothing says how to prompt it. Choose its "
            "instruction-tuned version, whose name often ends in -Instruct. Or copy the model to a folder, write a "
            "template to chat_template.jinja there, and give that folder as model."
        )
    _check_configuration(recipe, config)
    if recipe.target_modules != ["all-linear"]:
        _check_target_modules(recipe)
    if not _is_a_toy(recipe):
        _measure(recipe, config)
    return tokenizer, stops


def _check_configuration(recipe: Recipe, config: Any) -> None:
    text = config.get_text_config()
    if getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None):
        raise InputError(
            f"model={recipe.model} is quantised, and the trainer needs weights of 16 or 32 bits. "
            "Choose the model that it was made from."
        )
    positions = getattr(text, "max_position_embeddings", None) or -1
    if 0 < positions < recipe.context:
        raise InputError(f"context={recipe.context} is more than the {positions} positions of {recipe.model}.")
    if recipe.fast_step:
        from ..train.fast_step import MODEL_TYPES

        if config.model_type not in MODEL_TYPES:
            raise InputError(f"fast_step knows {', '.join(MODEL_TYPES)}, and {recipe.model} is a {config.model_type}.")


def _check_target_modules(recipe: Recipe) -> None:
    """PEFT is content if any one of the names matches."""
    layers = adaptable_layers(recipe.model_source, recipe.model_revision)
    kinds = sorted({layer.rpartition(".")[2] for layer in layers})
    for name in recipe.target_modules:
        if not any(f".{layer}".endswith(f".{name}") for layer in layers):
            cause = f"{recipe.model} has no linear layer {name!r}."
            raise InputError(f"target_modules: {cause}{suggestion(name, kinds)} It has {', '.join(kinds)}.")
        if name.endswith(IGNORED_BY_VLLM):
            raise InputError(f"target_modules: vLLM ignores an adapter on {IGNORED_BY_VLLM}. Leave that layer out.")


def _is_a_toy(recipe: Recipe) -> bool:
    """Or a copy of one. The tests measure those."""
    if recipe.model in toys.FOLDERS:
        return True
    file = Path(recipe.model_source, "config.json")
    originals = [folder / toys.MODEL.name / file.name for folder in toys.FOLDERS.values()]
    return file.is_file() and file.read_bytes() in [each.read_bytes() for each in originals if each.is_file()]


def trial_of(recipe: Recipe, config: Any) -> dict[str, Any]:
    """The arguments of `model_trial.find_fault`: all that its result depends on, beside the code."""
    settings = recipe.model_dump(include=_SETTINGS_ON_TRIAL)
    # A miniature has fewer layers, so `layers.20.mlp.up_proj` is tried as `mlp.up_proj`.
    settings["target_modules"] = sorted({re.sub(r"^(.*\.)?\d+\.", "", name) for name in recipe.target_modules})
    settings["engine"] = "vllm" if recipe.replica_urls else recipe.engine
    settings["trl"] = {key: value for key, value in recipe.trl.items() if key == "router_aux_loss_coef"}
    values = json.loads(json.dumps(config.to_dict(), default=str))
    return {"config": miniature.narrowed(values, recipe.context), "settings": settings}


def _measure(recipe: Recipe, config: Any) -> None:
    trial = json.dumps(trial_of(recipe, config), sort_keys=True)
    name = _digest(trial)
    with contextlib.suppress(OSError):  # the cache may be read-only
        if (cached_assets_path("lorasync", "models-measured") / name).exists():
            return
    if fault := _run_trial(trial):
        raise InputError(refusal(recipe, config, **fault))
    with contextlib.suppress(OSError):
        (cached_assets_path("lorasync", "models-measured") / name).touch()


def _digest(trial: str) -> str:
    digest = hashlib.sha256(trial.encode())
    for package in _PACKAGES_ON_TRIAL:
        digest.update(version(package).encode())
    for file in sorted(file for pattern in _CODE_ON_TRIAL for file in _KIT.glob(pattern)):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _run_trial(trial: str) -> dict[str, str] | None:
    """In a process of its own, since a trainer changes the seeds and the global state of the one that builds it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "fault.json")
        command = [sys.executable, "-P", "-m", f"{__package__}.model_trial", str(result)]
        env = inherited | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TMPDIR": folder}
        done = subprocess.run(command, input=trial, env=env, capture_output=True, text=True, errors="replace")
        if result.exists():
            return json.loads(result.read_text())
    last_words = done.stderr.strip().rpartition("\n")[2]
    return {"part": "miniature", "text": f"its process {ending(done.returncode)}: {last_words}"}


def refusal(recipe: Recipe, config: Any, part: str, text: str) -> str:
    """What to tell the user of a fault that the trial found."""
    model = f"model={recipe.model} ({config.model_type})"
    found = f"On a miniature with its configuration, {text.rstrip('.')}."
    if part == "engine":
        return f"{model} needs engine=vllm, since the embedded engine cannot compute it. {found}"
    if part == "share_prompts":
        return f"{model} needs share_prompts=false, since it cannot compute a shared prompt once. {found}"
    cause = "cannot be checked, so it is not trained" if part == "miniature" else "cannot be trained with this recipe"
    cure = "docs/models.md lists the kinds of model that work."
    if stateful := _layers_with_a_state(config.get_text_config()):
        cure = (
            f"It has {stateful} layers. TRL packs samples into one row, and such layers carry their state from each "
            "into the next. Choose a model with attention layers only, such as Qwen3."
        )
    elif part == "trainer" and recipe.target_modules != ["all-linear"]:
        cure = f"Try it without target_modules. {cure}"
    return f"{model} {cause}. {found} {cure}"


def _layers_with_a_state(config: Any) -> str:
    """Only explains a refusal. The measurement decides."""
    kinds = {str(kind) for kind in getattr(config, "layer_types", None) or []}
    return " and ".join(sorted(kinds & {"linear_attention", "conv", "mamba", "recurrent", "hybrid"}))
