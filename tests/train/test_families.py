"""The families that people train, with their real chat templates. tests/train/test_models.py has the architectures."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from lorakit.errors import InputError
from lorakit.launch import load_recipe
from lorakit.launch.scoring import try_in_this_process
from lorakit.launch.task import CheckedProblems, load_task
from lorakit.local.engine.core import Engine, EngineConfig, Request
from lorakit.local.engine.sampling import Sampling
from lorakit.task.chat import Turn
from support import bare_trainer, one_process
from support.families import FAMILIES, SMOL, save_model

CALL, COMPACT = '{"name": "multiply", "arguments": {"a": 2, "b": 3}}', '{"name":"multiply","arguments":{"a":2,"b":3}}'
LLAMA = '{"name": "multiply", "parameters": {"a": 2, "b": 3}}'
QWEN_CALLS = [
    f"<tool_call>\n{CALL}\n</tool_call><|im_end|>",
    f"I will multiply.\n\n<tool_call>\n{CALL}\n</tool_call><|im_end|>",
    f"<tool_call>{COMPACT}</tool_call><|im_end|>",
]
CALLS = {  # as the models really spell them
    "Qwen2.5": QWEN_CALLS,
    "Qwen3": [*QWEN_CALLS, f"<think>\nTimes.\n</think>\n\n{QWEN_CALLS[0]}", f"<think>Hm.</think>{QWEN_CALLS[2]}"],
    "Llama 3.2": [f"{LLAMA}<|eot_id|>", f"<|python_tag|>{LLAMA}<|eot_id|>", f"<|python_tag|>{LLAMA}<|eom_id|>"],
}
REWARD = """
import json, os

def score(completions, completion_texts, **_):
    with open(os.environ["WHAT_THE_REWARD_SAW"], "w") as file:
        json.dump([completions[0], completion_texts[0]], file)
    return list(range(len(completions)))
"""


@pytest.fixture(scope="module")
def recipe_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    (folder / "problems.jsonl").write_text(json.dumps({"prompt": "What is 2*3?", "answer": "6"}))
    (folder / "reward.py").write_text(REWARD)
    model = functools.cache(lambda name: save_model(FAMILIES[name], folder / name))
    task = {"dataset": folder / "problems.jsonl", "reward": f"{folder}/reward.py:score", "context": 2048}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lorakit.launch.model_check._measure", lambda *_: None)  # as these tests do themselves
        patch.setenv("WHAT_THE_REWARD_SAW", str(folder / "seen.json"))
        yield lambda name, **settings: load_recipe(model=model(name), **task | {"group_size": 4} | settings)


def saying(loop, *replies):
    """A replica that writes these replies in turn, again and again."""
    texts = iter(replies * loop.num_generations)

    def take_turn(prompt):
        ids = loop.task.chat.tokenizer.encode(next(texts), add_special_tokens=False)
        return Turn(prompt, ids, [-1.0] * len(ids))

    return take_turn


def trained_tokens(samples):
    return [token for one in samples for token, mask in zip(one.input_ids, one.completion_mask, strict=True) if mask]


@pytest.mark.parametrize("share_prompts", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_trainer_scores_every_sampled_token_as_the_engine_did(name, share_prompts, recipe_for, tmp_path):
    recipe = recipe_for(name, temperature=0.8, share_prompts=share_prompts, lookahead=1)
    trainer, loop = one_process.build(recipe, tmp_path / "run")
    engine = Engine(EngineConfig(recipe.model, logprobs_mode="processed_logprobs"))
    adapter, sampled = engine.load("v1", one_process.save_adapter(trainer, tmp_path / "v1")), []
    assert len(adapter.weights) == sum("lora_B" in key for key, _ in trainer.model.named_parameters())

    def take_turn(prompt):
        engine.generate(request := Request(prompt, Sampling(max_tokens=12, temperature=0.8), adapter))
        sampled.extend(request.output)
        return Turn(prompt, request.output, [each[token] for token, each in zip(request.output, request.logprobs)])  # noqa: B905

    samples = one_process.samples_of_a_group(loop, take_turn)
    row = one_process.micro_batch(trainer, samples)
    trained = row["completion_mask"][:, 1:].bool()
    assert trained_tokens(samples) == sampled and trained.sum() == len(sampled)
    ours, theirs = bare_trainer.logprobs(trainer, row)[0][trained], row["old_log_probs"][:, 1:][trained]
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_stop_token_ends_a_reply_in_the_engine_and_in_this_process(name, recipe_for):
    recipe = recipe_for(name, max_tokens=200, temperature=2)
    engine = Engine(EngineConfig(recipe.model))
    stops = engine.tokenizer.convert_tokens_to_ids(FAMILIES[name].stops)
    for stop in stops:
        favour = torch.zeros(len(engine.tokenizer)).index_fill(0, torch.tensor(stop), 1e4)
        hook = engine.model.lm_head.register_forward_hook(lambda _, __, logits, favour=favour: logits + favour)
        engine.generate(request := Request([1, 2, 3], Sampling(max_tokens=4)))
        hook.remove()
        assert (request.output, request.finish_reason) == ([stop], "stop")

    task = CheckedProblems([{"prompt": [{"role": "user", "content": "Hi"}]}], 0)
    (group,) = try_in_this_process(recipe, task, recipe.model, None, 8)
    assert any(one.finish_reason == "stop" for one in group)
    assert not [one for one in group for stop in FAMILIES[name].stops if stop in one.completion]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reward_sees_what_was_written(name, recipe_for, tmp_path):
    _, loop = one_process.build(recipe_for(name), tmp_path)
    thought, plain = "<think>\nSix?\n</think>\n\nSix.", f"So \\boxed{{6}}. <tool_call>{CALL}</tool_call> {LLAMA}"
    late_thought = "So \\boxed{1}. <think>a</think> Done."
    for text in (thought, plain, late_thought):
        for stop in FAMILIES[name].stops:
            samples = one_process.samples_of_a_group(loop, saying(loop, text + stop))
            (message,), written = json.loads(Path(os.environ["WHAT_THE_REWARD_SAW"]).read_text())
            assert written == text and samples[0].metrics.row["finish_reason"] == "stop"
            if name == "Qwen3" and text == thought:
                assert (message["reasoning_content"], message["content"]) == ("Six?", "Six.")
            elif name == "Qwen3" and text == late_thought:
                assert "\\boxed{1}" in message["content"] and "Done." in message["content"]
            else:
                assert message == {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_made_and_trained_on_however_it_is_spelt(name, recipe_for, tmp_path):
    _, loop = one_process.build(recipe_for(name, tools="toy-tools", group_size=2), tmp_path)
    answer = "\\boxed{6}" + FAMILIES[name].stops[0]
    for call in CALLS[name]:
        samples = one_process.samples_of_a_group(loop, saying(loop, call, answer))
        assert [message["content"] for message in samples[0].completion[1:]] == ["6", "\\boxed{6}"], call
        assert loop.task.chat.tokenizer.decode(trained_tokens(samples)) == (call + answer) * 2
        assert [sample.metrics["reward"] for sample in samples if sample.metrics] == [0, 1]  # once, however it forks


@pytest.mark.parametrize(
    "arguments", ['{"a": "\\ud800"}', '{"a": %s}' % ("[" * 1100), '{"a": %s}' % ("[" * 600 + "]" * 600)]
)
def test_a_call_that_could_not_be_sent_on_stays_text(arguments, recipe_for, tmp_path):
    _, loop = one_process.build(recipe_for("Qwen2.5", tools="toy-tools", group_size=2), tmp_path)
    call = f'<tool_call>{{"name": "multiply", "arguments": {arguments}}}</tool_call>'
    samples = one_process.samples_of_a_group(loop, saying(loop, call + "<|im_end|>"))
    assert samples[0].completion == [{"role": "assistant", "content": call}]


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in CALLS])
def test_a_family_with_no_form_for_calls_is_refused_tools(name, recipe_for):
    with pytest.raises(InputError, match="cannot call tools"):
        load_task(recipe_for(name, tools="toy-tools"))


@pytest.mark.slow
def test_our_template_for_smollm2_renders_as_the_real_one():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    talk = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
    for messages in (talk, talk[1:]):
        render = functools.partial(tokenizer.apply_chat_template, messages, tokenize=False, add_generation_prompt=True)
        assert render(chat_template=SMOL) == render()
