"""The model card: its example runs and behaves as the evaluation does, and names in it stay text."""

import json
import shutil
import tomllib

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lorakit.launch import load_recipe
from lorakit.launch.prepare import prepare
from lorakit.launch.scoring import try_in_this_process
from lorakit.launch.task import load_task
from lorakit.local import toy
from lorakit.local.toy.calculator import multiply
from lorakit.runfolder import read_rows, write_json
from lorakit.task.card import model_card


def blocks(card, language):
    return [token.content for token in MarkdownIt().parse(card) if token.type == "fence" and token.info == language]


def random_adapter(recipe, folder):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(recipe.model_source)
    policy = get_peft_model(base, LoraConfig(r=1, lora_alpha=1, target_modules="all-linear"))
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    policy.save_pretrained(folder)
    return folder


def run_example(recipe, question, folder):
    """What the card's code leaves behind, and the reply that `lorasync eval` gets."""
    run = prepare(recipe, folder / "run", say=str)
    adapter = random_adapter(recipe, folder / "adapter")
    (code,) = blocks(model_card(run, 1), "python")
    for placeholder, value in {
        "BASE_MODEL": recipe.model_source,
        "THIS_ADAPTER": adapter,
        "QUESTION": question,
    }.items():
        code = code.replace(placeholder, str(value))
    names = {"TOOLS": [multiply]}
    exec(code, names)
    task = load_task(recipe.held_out, str)
    task = task._replace(problems=task.problems[:1])
    ((tried,),) = try_in_this_process(recipe.held_out, task, recipe.model_source, adapter, 1)
    return names, tried


@pytest.mark.parametrize(
    "sampling",
    # A recipe for vLLM is scored through transformers, so with one seed it draws what the example draws.
    [{"temperature": 1.7, "trl.top_p": 0.99, "engine": "vllm"}, {"eval_temperature": 0}],
)
def test_the_example_writes_the_reply_that_the_evaluation_scores(tmp_path, capsys, sampling):
    model = shutil.copytree(toy.MODEL, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{{ opening }}" + template.read_text())
    defaults = json.loads((model / "generation_config.json").read_text())
    write_json(model / "generation_config.json", defaults | {"do_sample": True, "top_k": 2, "repetition_penalty": 2.0})
    (tmp_path / "set.csv").write_text("prompt,answer\nWhat is 1+4,5\n")
    (tmp_path / "held_out.csv").write_text("prompt,answer\nWhat is 123+456,579\n")
    settings = {"system_prompt": "Add.", "prompt_suffix": "?", "trl.chat_template_kwargs": {"opening": "1"}}
    sets = {"dataset": tmp_path / "set.csv", "eval_dataset": tmp_path / "held_out.csv"}
    recipe = load_recipe(model=model, max_tokens=40, context=200, **sets, **settings, **sampling)
    names, tried = run_example(recipe, "What is 123+456", tmp_path)
    assert capsys.readouterr().out.strip()
    torch.manual_seed(recipe.seed)
    ids, prompt = names["reply"]()
    assert names["tokenizer"].decode(ids, skip_special_tokens=True).strip() == tried.completion
    prompt = names["tokenizer"].decode(prompt)
    assert prompt.startswith("1") and "Add." in prompt and "What is 123+456?" in prompt


@pytest.mark.slow
def test_the_example_calls_the_tools(tmp_path):
    recipe = load_recipe("tools", eval_temperature=0)
    question = read_rows(toy.FOLDERS["toy-tools"] / "held_out.jsonl")[0]["prompt"][0]["content"]
    names, tried = run_example(recipe, question, tmp_path)
    _, call, result, last = names["messages"]
    assert result["content"] == str(multiply(**call["tool_calls"][0]["function"]["arguments"]))
    assert f"tool: {result['content']}" in tried.completion and tried.completion.endswith(last["content"])


def test_the_example_has_the_form_that_the_data_gives_its_prompts_but_none_of_its_words(tmp_path):
    system = {"role": "system", "content": "secret: box it."}
    chats = [
        [system, *({"role": role, "content": f"secret {n}"} for role in ("user", "assistant", "user"))] for n in "12"
    ]
    sets = {"chats": [{"prompt": chat, "answer": 1} for chat in chats], "bare": [{"problem": "secret", "answer": 1}]}
    for name, expected in {"chats": "other messages before the question", "bare": r"QUESTION\n\nWork it out"}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(sets[name]))
        card = model_card(prepare(load_recipe(dataset=tmp_path / f"{name}.json"), tmp_path / name), 1)
        assert expected in card and "secret" not in card


@pytest.mark.parametrize("name", ["a`<img src=x>`", "`` <b>x", "a\n\n<script>\n```\n# [x](y)", "<i>'\"*x*"])
def test_names_and_settings_stay_text(tmp_path, name):
    folder = prepare(load_recipe(eval_dataset="toy"), tmp_path)
    run = folder.about
    run["recipe"] |= dict.fromkeys(["model", "dataset", "eval_dataset", "system_prompt", "prompt_suffix"], name)
    run["recipe"] |= dict.fromkeys(["reward", "tools", "environment"], f"/my/{name.replace(chr(10), ' ')}.py:f")
    run["recipe"]["trl"] = {name: 1, "chat_template_kwargs": {name: name}}
    write_json(tmp_path / "run.json", run)
    row = {"step": 1, "reward": 1, "reward_se": 0, "samples": 1, "pass@1": 1, "problems": 1, "temperature": 1}
    (tmp_path / "eval.jsonl").write_text(json.dumps(row | {"length": 1, "cut_off": 0}) + "\n")
    card = ModelCard(model_card(folder, 1))
    tokens = MarkdownIt().parse(card.text)
    inline = [child for token in tokens for child in token.children or []]
    assert {token.type for token in inline} <= {"text", "code_inline", "softbreak"}
    assert [token.content for token in inline].count(" ".join(name.split())) == 3
    assert "html_block" not in {token.type for token in tokens} and card.data.base_model == name
    compile(*blocks(card.text, "python"), "card", "exec")
    assert tomllib.loads(*blocks(card.text, "toml"))["trl"] == run["recipe"]["trl"]


def test_no_private_key_is_shown_and_no_score_that_is_mostly_missing(tmp_path):
    run = prepare(load_recipe(eval_dataset="toy"), tmp_path)
    private = {"engine": "vllm", "vllm_args": ["--api-key", "secret"], "replica_urls": ["http://secret"]}
    run.update(recipe=run.about["recipe"] | private | {"namespace": "secret"}, model_revision="abc123")
    (tmp_path / "eval.jsonl").write_text(json.dumps({"step": 1, "reward": 1, "unscored": 15 / 16}) + "\n")
    card = model_card(run, 1)
    assert "secret" not in card and 'revision="abc123"' in card
    assert "left 94% of its replies unscored" in card and "Measured" not in card
