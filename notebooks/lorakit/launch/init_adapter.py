"""Finds the adapter that a run starts from, and refuses one that does not suit the recipe."""

import json
from pathlib import Path

from .. import runfolder
from ..errors import InputError
from ..recipe import Recipe
from ..runfolder import ADAPTER_FILES
from ..task.layers import layer_shapes
from ..train.targets import target_modules

NOT_PLAIN_LORA = (
    *("use_dora", "use_rslora", "use_qalora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias"),
    *("kasa_config", "arrow_config", "alora_invocation_tokens", "layer_replication"),
)
# PEFT's other ways to start, such as PiSSA, OLoRA, CorDA, LoftQ and LoRA-GA, rewrite the base model's weights.
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def adapter_files(recipe: Recipe) -> dict[str, Path]:
    """By their names in the run folder."""
    if not recipe.init_adapter:
        return {}
    from transformers.utils import cached_file

    source = Path(recipe.init_adapter_source)
    place = str(source / runfolder.FINAL) if (source / runfolder.RUN).exists() else recipe.init_adapter_source
    try:
        config, weights = files = [Path(cached_file(place, name) or "") for name in ADAPTER_FILES]
        _check_settings(json.loads(config.read_text()), recipe)
        _check_layers(weights, recipe)
    except InputError as error:
        raise InputError(f"init_adapter={recipe.init_adapter} does not suit this recipe: {error}") from None
    except Exception as error:  # the Hub's client and safetensors each have errors of their own
        wanted = " and ".join(ADAPTER_FILES)
        raise InputError(f"init_adapter={place} must be a folder or Hub model with {wanted}: {error}") from error
    return {f"{runfolder.INIT}/{name}": file for name, file in zip(ADAPTER_FILES, files, strict=True)}


def _check_settings(config: dict, recipe: Recipe) -> None:
    if config.get("peft_type") != "LORA" or any(map(config.get, NOT_PLAIN_LORA)):
        raise InputError("it is not a plain LoRA adapter.")
    if (start := str(config.get("init_lora_weights", True))).lower() not in _KEEP_THE_BASE:
        raise InputError(
            f"init_lora_weights={start} rewrote its base model's weights. Save it as plain LoRA with PEFT's "
            "path_initial_model_for_weight_conversion, or merge it and give the result as model."
        )
    if (config["r"], config["lora_alpha"]) != (recipe.rank, recipe.alpha):
        raise InputError(f"it needs rank={config['r']} and alpha={config['lora_alpha']}.")
    base = config.get("base_model_name_or_path") or "/"
    both_on_the_hub = not (Path(base).is_absolute() or Path(base).exists() or Path(recipe.model_source).is_absolute())
    if both_on_the_hub and base.lower() != recipe.model.lower():  # a folder may have been moved, so it proves nothing
        raise InputError(f"it was trained on {base}, and not on {recipe.model}.")


def _check_layers(weights: Path, recipe: Recipe) -> None:
    from safetensors import safe_open

    wanted, targets = {}, target_modules(recipe)
    for layer, (inputs, outputs) in layer_shapes(recipe.model_source, recipe.model_revision).items():
        if any(name == "all-linear" or f".{layer}".endswith(f".{name}") for name in targets):
            wanted[f"base_model.model.{layer}.lora_A.weight"] = [recipe.rank, inputs]
            wanted[f"base_model.model.{layer}.lora_B.weight"] = [outputs, recipe.rank]
    with safe_open(weights, "pt") as file:
        found = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (it is no mapping)
    for name in sorted(wanted | found):
        if found.get(name) != wanted.get(name):
            has, needs = found.get(name, "nothing"), wanted.get(name, "nothing")
            raise InputError(f"for {name} it has {has}, where model and target_modules call for {needs}.")
