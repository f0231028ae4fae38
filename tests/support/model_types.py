"""Every causal model type of the pinned transformers, each with its default configuration."""

import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto import modeling_auto

from lorakit import toys
from lorakit.launch import load_recipe, model_check, model_trial

from . import one_process

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

# What a real model's configuration has, and the default one lacks: a value that it needs, or one that TRL would miss.
AS_IN_REAL_MODELS = {
    "dbrx": {"attn_config": {"rope_theta": 500_000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "granite": {"logits_scaling": 8.0, "attention_dropout": 0.1},
    "granite_swa": {"logits_scaling": 8.0},
    "granitemoe": {"logits_scaling": 6.0},
    "granitemoe_swa": {"logits_scaling": 6.0},
    "granitemoeshared": {"logits_scaling": 6.0},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hyperclovax": {"logits_scaling": 0.125},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}


def config_of(model_type, **changes):
    config = AutoConfig.for_model(model_type, **AS_IN_REAL_MODELS.get(model_type, {}) | changes)
    sees_images = config.get_text_config() is not config and model_type in WITH_IMAGES
    config.architectures = [(WITH_IMAGES if sees_images else CAUSAL)[model_type]]
    return config


def fault_in(config, **settings):
    """The check's trial, in this process. A model that is no toy takes the defaults of a real one."""
    recipe = load_recipe(**{"model": "some/model", "context": 8192} | settings)
    with one_process.trl_as_it_was():
        return model_trial.find_fault(**model_check.trial_of(recipe, config))


def save_miniature(config, folder):
    """With the toy's tokenizer, so that a run can use it."""
    small = model_check.trial_of(load_recipe(context=8192), config)["config"]
    model = model_trial.random_model(small)
    logits = model(input_ids=torch.arange(10, 20)[None], use_cache=False).logits
    if logits.softmax(-1).amax(-1).mean() > 0.9:  # it would only repeat a token, and equal replies give no gradient
        model.get_output_embeddings().weight.data *= 0.1
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(toys.MODEL).save_pretrained(folder)
    return folder
