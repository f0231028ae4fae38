"""`lorasync export` and `merge_adapter`. tests/benchmarks/export.py tries a real model, with vLLM and Ollama."""

import json
import re
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorakit import runfolder
from lorakit.errors import InputError
from lorakit.launch import export
from lorakit.local import toy
from lorakit.task import model_folder
from lorakit.task.evaluate import load_policy, merge_adapter, sample_answers
from lorakit.task.modelfile import NoModelfile, layout_of, modelfile
from lorakit.task.prompting import Prompting
from lorakit.trl_fields import SAMPLING
from lorasync.cli import main
from support import ROOT, plain_user
from support.families import FAMILIES, save_model

STORED = ROOT / "tests/stored"
ADAPTER = STORED / "format-1-whole/final-adapter"
AWKWARD = 'Say """it\'s""" {{ .System }} {% raw %} }} \\n\\ NAME VALUE %s 北京😀\x00\r\u2028\n"'
QUESTIONS = [f"What is {a}+{b}?" for a, b in zip(range(135, 999, 77), range(987, 100, -71), strict=False)]


def stored_run(folder, release="release-0.3", **changes):
    run = shutil.copytree(STORED / release, folder / "run")
    about = json.loads((run / "run.json").read_text())
    about["recipe"] |= changes
    (run / "run.json").write_text(json.dumps(about))
    return run


def prompting(system="", suffix="", **options):
    return Prompting(system, suffix, options, 0, SAMPLING, 8)


def rendered(tokenizer, *contents, system="", **options):
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]
    opening = [{"role": "system", "content": system}] if system else []
    return tokenizer.apply_chat_template(opening + messages, tokenize=False, add_generation_prompt=True, **options)


def tokenizer_with(template):
    tokenizer = AutoTokenizer.from_pretrained(toy.MODEL, bos_token="<bos>")
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """An export, and what evaluation replies. The base is in bfloat16, and has not the default rope_theta."""
    folder = tmp_path_factory.mktemp("export")
    base = shutil.copytree(toy.MODEL, folder / "base")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model.config.rope_parameters["rope_theta"] = 300.0
    model.save_pretrained(base)
    (base / "LICENSE.txt").write_text("Be kind.")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    (base / "customers.csv").write_text("private")
    run = stored_run(folder, model=str(base), system_prompt="Add.", prompt_suffix=" Box it.", eval_temperature=0)

    system = {"role": "system", "content": "Add."}
    problems = [
        {"prompt": [system, {"role": "user", "content": f"{text} Box it."}], "answer": "0"} for text in QUESTIONS
    ]
    groups = sample_answers(*load_policy(base, run / "final-adapter"), problems, temperature=0)
    return export(run, folder / "out"), [answer.text for (answer,) in groups]


def test_a_plain_user_gets_the_evaluated_replies(exported):
    folder, evaluated = exported
    assert [text.strip() for text in plain_user.replies(folder, QUESTIONS)["replies"]] == evaluated
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.float32


@pytest.mark.slow
def test_so_does_a_user_of_transformers_4(exported, tmp_path):
    folder, evaluated = exported
    got = plain_user.replies_of(plain_user.install_older(tmp_path), folder, QUESTIONS)
    assert got["version"].startswith("4.57") and [text.strip() for text in got["replies"]] == evaluated


def test_the_licence_travels_and_nothing_else_of_the_bases_folder(exported):
    folder, _ = exported
    assert (folder / "LICENSE.txt").read_text() == "Be kind." and not (folder / "customers.csv").exists()
    assert (folder / "tokenizer.json").read_bytes() == (toy.MODEL / "tokenizer.json").read_bytes()
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    card = (folder / "README.md").read_text()
    assert 'license: "mit"' in card and "| This adapter |" in card
    assert str(folder.parent) not in card + (folder / "config.json").read_text() + (folder / "Modelfile").read_text()


def test_the_cards_example_runs(exported, capsys):
    folder, evaluated = exported
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("THIS_MODEL", str(folder)).replace("QUESTION", QUESTIONS[0]), {})
    assert capsys.readouterr().out.strip() == evaluated[0]


@pytest.mark.parametrize("release", ["format-1-whole", "release-0.2", "release-0.3"])
def test_a_run_of_each_release_is_exported_twice(release, tmp_path):
    run = shutil.copytree(STORED / release, tmp_path / "run")
    for adapter in ("final-adapter", "checkpoint-2/"):
        assert main(["export", str(run), "--out", str(tmp_path / "out"), "--adapter", adapter]) == 0
    assert "after step 2 of" in (tmp_path / "out/README.md").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def test_an_adapter_of_an_unknown_step_gets_no_score_and_a_missing_one_is_refused(tmp_path):
    run, out = stored_run(tmp_path), tmp_path / "out"
    assert "its score is not known" in (export(run, out, adapter="best-adapter") / "README.md").read_text()
    shutil.rmtree(run / "final-adapter")
    with pytest.raises(InputError, match=r"no final-adapter.*--adapter: checkpoint-2, best-adapter"):
        export(run, out)
    with pytest.raises(InputError, match="not a run folder"):
        export(run / "best-adapter", out)
    with pytest.raises(InputError, match="which is gone"):
        export(stored_run(tmp_path / "other", model="/no/such/model"), out)


def test_only_an_untouched_merge_is_replaced(tmp_path, monkeypatch):
    model, merged = shutil.copytree(toy.MODEL, tmp_path / "model"), tmp_path / "out"
    merge_adapter(model, ADAPTER, merged)
    with pytest.raises(InputError, match="would overwrite"):
        merge_adapter(merged, ADAPTER, merged)
    (merged / "notes.txt").write_text("mine")
    for out in (model, merged, merged / "notes.txt", stored_run(tmp_path) / "checkpoint-2"):
        with pytest.raises(InputError, match="would overwrite"):
            merge_adapter(model, ADAPTER, out)
    assert (merged / "notes.txt").read_text() == "mine"
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="in use"):
        merge_adapter(model, ADAPTER, ".")


def test_an_interrupt_a_rival_or_a_late_file_costs_nothing(tmp_path):
    out = tmp_path / "out"
    (tmp_path / ".out.merging/new").mkdir(parents=True)  # as a kill leaves it
    with model_folder.replacing(out, "base") as new:
        (new / "config.json").write_text("first")
        with pytest.raises(InputError, match="Another command"), model_folder.replacing(out, "base"):
            pass
    with pytest.raises(KeyboardInterrupt), model_folder.replacing(out, "base") as new:
        (new / "config.json").write_text("second")
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="would overwrite"), model_folder.replacing(out, "base"):
        (out / "notes.txt").write_text("mine")
    assert (out / "config.json").read_text() == "first" and list(tmp_path.iterdir()) == [out]


def test_a_merge_keeps_the_adapters_own_template(tmp_path):
    adapter = shutil.copytree(ADAPTER, tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    merge_adapter(toy.MODEL, adapter, tmp_path / "merged")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == "Q: {{ messages[0].content }}"


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_keeps_its_logits_its_prompts_and_its_stop_tokens(name, tmp_path):
    base = save_model(FAMILIES[name], tmp_path / "base")
    options = {"enable_thinking": False}
    changes = {"system_prompt": AWKWARD, "prompt_suffix": AWKWARD, "trl": {"chat_template_kwargs": options}}
    run = stored_run(tmp_path, model=str(base), **changes)
    lora = LoraConfig(r=1, target_modules="all-linear", init_lora_weights=False)
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).eval()
    policy.save_pretrained(run / "final-adapter")

    out = export(run, tmp_path / "out")
    model, ids = AutoModelForCausalLM.from_pretrained(out), torch.arange(20)[None]
    torch.testing.assert_close(model(ids).logits, policy(ids).logits, atol=1e-3, rtol=1e-3)
    old, new = map(AutoTokenizer.from_pretrained, (base, out))
    assert new.convert_ids_to_tokens(model.generation_config.eos_token_id) == FAMILIES[name].stops
    expected = rendered(old, "One", "Two", "Three" + AWKWARD, system=AWKWARD, **options)
    assert new.encode(rendered(new, "One", "Two", "Three")) == old.encode(expected)
    layout = layout_of(new)
    assert f"{layout.opening}One{layout.before_reply}Two{layout.after_reply}Three{layout.closing}" == expected
    assert (out / "Modelfile").read_text().count('"""') == 2


def test_any_text_stays_text_in_both_templates():
    plain = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    tokenizer = tokenizer_with(plain)

    @settings(max_examples=30)
    @given(st.lists(st.sampled_from([*AWKWARD, *AWKWARD.split()]), min_size=1).map("".join))
    def check(text):
        tokenizer.chat_template = prompting(text, text).around(plain)
        assert rendered(tokenizer, "?") == f"[{text}][?{text}]"
        written = modelfile(tokenizer, prompting(), [258], 256, adds_bos=False)
        opening = re.search(r'else }}{{ "([^"]*)" }}\n', written)[1]
        assert opening.encode("ascii").decode("unicode_escape") == f"[{text}][" and written.count('"""') == 2

    check()


def test_a_callers_own_system_message_or_option_wins_and_the_suffix_comes_once():
    base = FAMILIES["Qwen3"].template
    old, new = tokenizer_with(base), tokenizer_with(prompting("Ours", "!", enable_thinking=False).around(base))
    expected = rendered(old, "Hi!", system="Mine", enable_thinking=True)
    for question in ("Hi", "Hi!", [{"type": "text", "text": "Hi"}]):
        assert rendered(new, question, system="Mine", enable_thinking=True) == expected


def test_ollama_gets_one_bos_and_no_template_that_it_cannot_follow():
    llama = tokenizer_with(FAMILIES["Llama 3.2"].template)
    assert "<bos>" in modelfile(llama, prompting(), [], 256, adds_bos=False)
    assert "<bos>" not in modelfile(llama, prompting(), [], 256, adds_bos=True)
    for template in ("{{ messages[-1].content }}", "{{ raise_exception('no') }}"):
        with pytest.raises(NoModelfile):
            layout_of(tokenizer_with(template))


def test_sampling_is_evaluations_and_a_run_with_tools_gets_no_modelfile(tmp_path):
    said, model = [], str(toy.MODEL.parents[1] / "tool_files/model")
    run = stored_run(tmp_path, model=model, tools=["toy-tools"], eval_temperature=0.5, trl={"top_p": 0.9})
    out = export(run, tmp_path / "out", say=said.append)
    generation = json.loads((out / "generation_config.json").read_text())
    assert generation.items() >= {"temperature": 0.5, "top_p": 0.9, "top_k": 0, "max_new_tokens": 48}.items()
    assert "no Modelfile" in said[0] and not (out / "Modelfile").exists() and runfolder.is_untouched(out)
