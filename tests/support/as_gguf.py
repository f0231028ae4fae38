"""Writes a Llama model and its adapter in llama.cpp's format, in float32. It needs the package gguf."""

import json

import gguf
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def in_llama_cpps_order(name, weight, config):
    """Its rotation pairs neighbouring numbers of a head, where transformers pairs the two halves."""
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for layer, count in heads.items():
        if layer in name and "lora_A" not in name:
            return weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
    return weight


def write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(model_name, adapter, model_file, adapter_file):
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    tokenizer, config = AutoTokenizer.from_pretrained(model_name), model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)

    writer = gguf.GGUFWriter(model_file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    for name, weight in model.named_parameters():
        ordered = in_llama_cpps_order(name, weight.detach(), config)
        writer.add_tensor(names.get_name(name, [".weight"]), ordered.numpy())
    write(writer)

    writer = gguf.GGUFWriter(adapter_file, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"])
    for name, weight in load_file(adapter / "adapter_model.safetensors").items():
        layer, _, side = name.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        ordered = in_llama_cpps_order(name, weight, config)
        writer.add_tensor(f"{names.get_name(layer)}.weight.{side.lower()}", ordered.numpy())
    write(writer)
