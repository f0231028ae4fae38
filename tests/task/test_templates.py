"""Real chat templates on the toy's tokenizer: where a reply ends, and what a reward reads of it."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lorakit.errors import InputError
from lorakit.local import toy
from lorakit.task.chat import Chat, Conversation, Turn
from lorakit.task.replies import as_written, stop_tokens
from lorakit.task.templates import refuse_templated

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
PROMPT = [{"role": "user", "content": "Hi"}]
CONTROLS = {  # the first ends a turn
    "qwen2_5": ["<|im_end|>", "<|im_start|>"],
    "llama3_2": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "gemma3": ["<end_of_turn>", "<start_of_turn>"],
    "phi3_5": ["<|end|>", "<|user|>", "<|assistant|>"],
    "gptoss": ["<|return|>", "<|end|>", "<|start|>", "<|message|>", "<|channel|>"],
    "glm4moe": ["<|user|>", "<|assistant|>"],
    "deepseek_r1_distill": ["<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"],
}


def tokenizer_of(family):
    tokenizer = AutoTokenizer.from_pretrained(toy.MODEL)
    tokenizer.add_special_tokens({"eos_token": "<eos>", "bos_token": "<bos>"})
    tokenizer.add_tokens(CONTROLS[family], special_tokens=True)
    tokenizer.chat_template = (TEMPLATES / f"{family}.jinja").read_text()
    return tokenizer


def chat_of(tokenizer):
    return Chat(tokenizer, stop_tokens(tokenizer, SimpleNamespace(eos_token_id=None)))


@pytest.mark.parametrize("family", CONTROLS)
def test_a_reply_stops_where_the_template_ends_a_turn_though_no_configuration_says_so(family):
    tokenizer = tokenizer_of(family)
    assert tokenizer.convert_ids_to_tokens(list(chat_of(tokenizer).stops)) == ["<eos>", CONTROLS[family][0]]


@pytest.mark.parametrize("family", CONTROLS)
@pytest.mark.parametrize("asks_for_a_reply", [False, True])
def test_a_prompt_that_holds_the_models_own_template_is_refused(family, asks_for_a_reply):
    tokenizer = tokenizer_of(family)
    text = tokenizer.apply_chat_template(PROMPT, tokenize=False, add_generation_prompt=asks_for_a_reply)
    texts = ["Sum up:\nUser: Hi\nAssistant: Hello", "What does <eos> mean?", text]
    problems = [{"prompt": [{"role": "user", "content": each}]} for each in texts]
    with pytest.raises(InputError, match=r"^1 of the prompts, such as problem 3.*system_prompt"):
        refuse_templated(problems, tokenizer)


@pytest.mark.parametrize(
    ("reply", "content"), [("Maybe Lima or Quito or", ""), ("Lima?<eos>", ""), ("Quito?</think>\nLima<eos>", "Lima")]
)
def test_a_thought_that_the_prompt_opened_is_no_answer(reply, content):
    chat = chat_of(tokenizer_of("deepseek_r1_distill"))
    message = chat.message(chat.tokenizer.encode(reply), chat.prompt_ids(PROMPT))
    assert message["content"] == content and reply.startswith(message["reasoning_content"])


def test_a_reply_is_kept_exactly_as_written():
    chat, code = chat_of(tokenizer_of("qwen2_5")), "    return a , b\n\n"
    talk = Conversation(chat, PROMPT)
    talk.add(Turn(talk.next_prompt, chat.tokenizer.encode(code + "<|im_end|>")))
    assert talk.written == code


def test_a_tokenizer_that_drops_a_first_space_does_not_shorten_an_indent():
    backend = Tokenizer(models.BPE({"▁": 0, "x": 1, "\n": 2}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert tokenizer.decode([0, 0, 1]) == " x"
    assert as_written(tokenizer, [0, 0, 1], stops=[], prompt_ids=[1, 2]) == "  x"
