"""Conversations with tools, on the second toy's tokenizer."""

import asyncio
import threading

import pytest
from transformers.utils import get_json_schema
from trl.chat_template_utils import deepseek_r1_distill_chat_template, qwen3_chat_template

from lorakit.errors import InputError
from lorakit.launch import load_recipe
from lorakit.launch.scoring import try_in_this_process
from lorakit.launch.task import load_task
from lorakit.local.toy.calculator import multiply
from lorakit.task.calls import call_tool
from lorakit.task.chat import Conversation, Turn
from lorakit.task.replies import load_tokenizer
from lorakit.train.parsing import chat_of
from support.commands import wait_for

PROMPT = [{"role": "user", "content": "What is 2*3?"}]
CALL = '<multiply>{"a": 2, "b": 3}</>'


async def converse(replies, tool=multiply, **settings):
    recipe = load_recipe("tools", **settings)
    chat, replies = chat_of(recipe, *load_tokenizer(recipe.model_source)), iter(replies)

    async def generate(prompt):
        return Turn(prompt, chat.tokenizer.encode(next(replies) + "<|im_end|>"))

    talk = Conversation(chat, PROMPT, [get_json_schema(multiply)])
    return await talk.hold(generate, lambda _, arguments: call_tool(tool, arguments, chat.tool_timeout_s))


def raises(a, b):
    raise KeyError(a)


def exits(a, b):
    raise SystemExit(3)


def spins(a, b):
    while True:
        pass


async def waits(a, b):
    await asyncio.Event().wait()


def talks_too_much(a, b):
    return "6" * 1000


async def test_each_turn_continues_the_tokens_of_the_last():
    talk = await converse([CALL, "\\boxed{6}"])
    assert [message["content"] for message in talk.completion] == ["", "6", "\\boxed{6}"] and talk.ending == "stop"
    first, second = talk.turns
    assert second.prompt_ids[: len(first.prompt_ids + first.ids)] == first.prompt_ids + first.ids


@pytest.mark.parametrize(
    ("tool", "ending"),
    [
        (raises, "tool_error"),
        (exits, "tool_error"),
        (spins, "tool_timeout"),
        (waits, "tool_timeout"),
        (talks_too_much, "context"),
    ],
)
async def test_a_tool_that_goes_wrong_ends_only_its_conversation(tool, ending):
    talk = await converse([CALL], tool, tool_timeout_s=0.05 if ending == "tool_timeout" else 30)
    assert talk.ending == ending and talk.completion[-1]["role"] == "tool"
    wait_for(lambda: "tool" not in [thread.name for thread in threading.enumerate()], timeout=10)


@pytest.mark.parametrize(
    ("replies", "ending", "failed_calls"),
    [
        (['<multiply>{"a": 2}</>'], "tool_error", 1),
        (["<multiply>[2, 3]</>"], "tool_error", 1),
        (['<multiply>{"a": 2,</>'], "stop", 0),
        (['<divide>{"a": 2}</>', "Sorry."], "stop", 1),
        ([CALL] * 2, "too_many_calls", 0),
    ],
)
async def test_whatever_the_model_writes_the_conversation_ends(replies, ending, failed_calls):
    talk = await converse(replies, trl={"max_tool_calling_iterations": 1})
    assert (talk.ending, talk.failed_calls) == (ending, failed_calls)


def test_a_thinking_models_reasoning_is_apart_from_its_answer_and_can_be_switched_off():
    recipe = load_recipe(trl={"chat_template_kwargs": {"enable_thinking": False}})
    tokenizer, stops = load_tokenizer(recipe.model_source)
    tokenizer.chat_template = qwen3_chat_template
    assert "</think>" in tokenizer.decode(chat_of(recipe, tokenizer, stops).prompt_ids(PROMPT))
    chat = chat_of(load_recipe(), tokenizer, stops)
    message = chat.message(tokenizer.encode("<think>\nFive?\n</think>\n\nSix.<|im_end|>"), chat.prompt_ids(PROMPT))
    assert (message["reasoning_content"], message["content"]) == ("Five?", "Six.")


@pytest.mark.parametrize(
    ("template", "opening"),
    [(deepseek_r1_distill_chat_template, ""), (qwen3_chat_template, "<think>\n")],
    ids=["R1", "Qwen3"],
)
def test_a_reply_that_is_cut_off_inside_its_thought_has_no_content(template, opening):
    tokenizer, stops = load_tokenizer(load_recipe().model_source)
    tokenizer.chat_template = template
    chat = chat_of(load_recipe(), tokenizer, stops)
    for ending, content in [("", ""), ("</think>\n\nLima", "Lima")]:
        message = chat.message(tokenizer.encode(f"{opening}Maybe Lima or Quito or{ending}"), chat.prompt_ids(PROMPT))
        assert (message["reasoning_content"], message["content"]) == ("Maybe Lima or Quito or", content)


def test_a_model_that_cannot_call_tools_is_refused():
    with pytest.raises(InputError, match="model=toy cannot call tools"):
        load_task(load_recipe(tools="toy-tools"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "source", "complaint"),
    [
        ("tools", "def mine(a): ...", "type hints"),
        ("environment", "class mine:\n  def reset(self, **_): return {}['oops']", "line 2, in reset"),
    ],
)
def test_tools_and_environments_are_tried_first(tmp_path, key, source, complaint):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=complaint):
        load_task(load_recipe("tools", **{key: f"{tmp_path}/mine.py:mine"}))


def test_the_second_toy_is_right_only_with_its_tool_and_only_some_of_the_time():
    recipe = load_recipe("tools")
    task = load_task(recipe)
    groups = try_in_this_process(recipe, task._replace(problems=task.problems[:32]), recipe.model_source, None, 2)
    tries = [one for group in groups for one in group]
    solved = [one for one in tries if one.solved]
    assert 0.15 < len(solved) / len(tries) < 0.6 and all("multiply" in one.completion for one in solved)
