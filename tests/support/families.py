"""Tiny random models of the families that people train, each with its real chat template and stop tokens."""

from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast
from trl import chat_template_utils as trl

# TRL does not ship SmolLM2's template. This renders as it does, which a test checks against the real one.
SMOL = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by "
    "Hugging Face<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATML, THINK, CALL = ["<|im_start|>"], ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
QWEN_STOPS = ["<|im_end|>", "<|endoftext|>"]


class Family(NamedTuple):
    model_type: str
    template: str
    stops: list[str]  # the tokenizer's own first, and then those that only the generation config names
    special: list[str]
    words: list[str] = ()  # added tokens that are not special
    config: dict[str, Any] | None = None


GEMMA = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8}
FAMILIES = {
    "Qwen2.5": Family("qwen2", trl.qwen2_5_chat_template, QWEN_STOPS, CHATML, CALL),
    "Qwen3": Family("qwen3", trl.qwen3_chat_template, QWEN_STOPS, CHATML, CALL + THINK),
    "Llama 3.2": Family(
        "llama",
        trl.llama3_2_chat_template,
        ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
        ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
    ),
    "Gemma 3": Family(
        "gemma3_text", trl.gemma3_chat_template, ["<eos>", "<end_of_turn>"], ["<start_of_turn>"], [], GEMMA
    ),
    "Phi-3.5": Family("phi3", trl.phi3_5_chat_template, ["<|endoftext|>", "<|end|>"], ["<|user|>", "<|assistant|>"]),
    "SmolLM2": Family("llama", SMOL, ["<|im_end|>"], CHATML, [], {"tie_word_embeddings": True}),
}
FAMILIES["Gemma 3 with vision"] = FAMILIES["Gemma 3"]._replace(model_type="gemma3")


def save_model(family, folder):
    vocabulary = {character: number for number, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token=family.stops[0])
    tokenizer.add_tokens([*family.stops, *family.special], special_tokens=True)
    tokenizer.add_tokens(list(family.words))
    tokenizer.chat_template = family.template
    tokenizer.save_pretrained(folder)

    stops = tokenizer.convert_tokens_to_ids(family.stops)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": len(tokenizer), "initializer_range": 0.3}
    text |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": stops[0], **(family.config or {})}
    if family.model_type == "gemma3":
        vision = sizes | {"image_size": 16, "patch_size": 8}
        text = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family.model_type, **text))
    model.generation_config = GenerationConfig(eos_token_id=stops)
    model.save_pretrained(folder)
    return folder
