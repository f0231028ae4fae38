"""Loads a model for TRL's async trainer, so that the trainer gives a token the probability that a sampler gives it.

TRL runs the decoder in training mode and then applies the head itself. What that would get wrong is mended here.
"""

import re
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from trl.trainer.utils import create_model_from_path

from ..errors import RunError

_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter_noise")


def load_model(name: str, *, attention: str, untie_head: bool = False, **options: Any) -> Any:
    """`attention` is used if the model can be computed with it. `options` are those of `from_pretrained`."""
    source = {key: options[key] for key in ("revision", "trust_remote_code") if key in options}
    config = AutoConfig.from_pretrained(name, **source)
    _switch_off_noise(config.get_text_config())
    architecture = architecture_of(config)
    options["attn_implementation"] = _usable_attention(attention, architecture, config.get_text_config())
    options["use_kernels"] = False  # or a GPU's first step would fetch unpinned kernels from the Hub
    model, loaded = create_model_from_path(name, architecture, config=config, output_loading_info=True, **options)
    if missing := sorted(loaded["missing_keys"]):  # transformers only warns, and draws them at random
        raise RunError(
            f"The files of {name} lack {len(missing)} of the weights that its config.json calls for, such as "
            f"{missing[0]}. Download or save the model again, whole."
        )

    _declare_logit_scale(model.config.get_text_config())
    if untie_head and model.config.tie_word_embeddings:  # FSDP2 cannot shard one tensor into two groups
        head = model.get_output_embeddings()
        head.weight = type(head.weight)(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    _name_parts_as_llama_does(model)
    return model


def architecture_of(config: Any) -> Any:
    """The class that the model was saved from, which for a model that also sees images is no plain causal model."""
    known = [name for name in config.architectures or [] if hasattr(transformers, name)]
    return getattr(transformers, known[0]) if known else AutoModelForCausalLM


def _switch_off_noise(config: Any) -> None:
    """A sampler uses no dropout, so the trainer must not. Layers copy these rates when they are built."""
    for key, value in config.to_dict().items():
        if _NOISE.search(key) and isinstance(value, float):
            setattr(config, key, 0.0)


def _usable_attention(wanted: str, architecture: Any, config: Any) -> str:
    if wanted != "sdpa" and getattr(architecture, "_supports_flash_attn", True):
        return wanted
    has_softcap = getattr(config, "attn_logit_softcapping", None)  # SDPA would ignore it without a word
    has_sdpa = getattr(architecture, "_supports_sdpa", True)
    return "sdpa" if has_sdpa and not has_softcap else "eager"


def _declare_logit_scale(config: Any) -> None:
    """TRL multiplies by `logit_scale`. Granite divides by `logits_scaling`, and HyperCLOVA X multiplies by it."""
    if scaling := getattr(config, "logits_scaling", None):
        config.logit_scale = scaling if config.model_type == "hyperclovax" else 1 / scaling


def _name_parts_as_llama_does(model: Any) -> None:
    """TRL asks for `model` and `lm_head`. Set this way, they are no new submodules, so the adapter's names stay."""
    if not hasattr(model, "model"):
        vars(model)["model"] = model.get_decoder() if model.base_model is model else model.base_model
    if not hasattr(model, "lm_head"):
        vars(model)["lm_head"] = model.get_output_embeddings()
