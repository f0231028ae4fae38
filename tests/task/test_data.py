import csv
import functools
import importlib.util
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer

from lorakit.errors import InputError
from lorakit.local import toy
from lorakit.task import data, lengths
from lorakit.task.data import ASK_FOR_BOX, load_problems, prompt_ids, save_problems, that_fit
from lorakit.task.reward import is_correct

CLEAN = '{"prompt": "Café?", "answer": "007"}\n{"prompt": "b\u2028c", "answer": 1.50}\n'
CHAT = [{"role": role, "content": "Hi."} for role in ("system", "user", "assistant", "user")]


def load(tmp_path, content):
    (tmp_path / "set.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_problems(tmp_path / "set.jsonl")


@pytest.mark.parametrize(
    "content",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n\r\n"), CLEAN.rstrip(), CLEAN.replace("answer", "Answer ")],
)
def test_files_as_people_save_them_load_alike_with_answers_as_typed(tmp_path, content):
    assert [(p["prompt"][0]["content"], p["answer"]) for p in load(tmp_path, content)] == [
        ("Café?", "007"),
        ("b\u2028c", "1.50"),
    ]


def test_a_bare_problem_is_asked_for_a_box(tmp_path):
    (problem,) = load(tmp_path, '{"problem": "1+1?", "answer": "2"}')
    assert problem["prompt"] == [{"role": "user", "content": "1+1?" + ASK_FOR_BOX}]


def test_the_sanity_sets_hub_layout(tmp_path):
    prompt = [{"role": "user", "content": "Box 1+1."}]
    rows = [{"prompt": prompt, "reward_model": {"ground_truth": "2", "style": "rule"}, "ability": "math"}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "data" / "train-00000-of-00001.parquet")
    assert load_problems(tmp_path) == [{"prompt": prompt, "answer": "2"}]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "no problems"),
        ("My problems\n" + CLEAN, "line 1: not JSON"),
        (CLEAN + '{"prompt": "a"}', "line 3: `answer`"),
        (CLEAN + '{"query": "a", "answer": "1"}', "line 3: needs .*`problem`.*query"),
        (json.dumps({"prompt": [{"role": "user"}], "answer": "1"}), "line 1: needs"),
        ("[1]", "line 1: expected an object"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_line_and_cause(tmp_path, content, complaint):
    with pytest.raises(InputError, match=complaint):
        load(tmp_path, content)


ROWS = [("Café, or tea?", "007"), ('Say "a;b"\nthen stop', "1/2"), ("NA", "1.50"), ("12", "null")]
CSV = 'prompt,answer\n"Café, or tea?",007\n"Say ""a;b""\nthen stop",1/2\nNA,1.50\n12,null\n'


def saved(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_problems(tmp_path / name, **options)


def pairs(problems):
    return [(problem["prompt"][-1]["content"], problem["answer"]) for problem in problems]


@given(
    separator=st.sampled_from(",;\t|"),
    header=st.sampled_from([("prompt", "answer"), ("Prompt", "ANSWER"), (" prompt ", "Answer ")]),
    above=st.sampled_from(["", "My problems\n", "Answer\n\n", "sep=;\n", "Sums, 2026; draft,,\n,,\n"]),
    mark=st.sampled_from(["", "\ufeff"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    gap=st.sampled_from([None, [], ["", ""], [" "]]),
    extra=st.sampled_from([[], [""], ["note"]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_as_people_save_it_loads_as_the_clean_file(
    tmp_path, separator, header, above, mark, ending, gap, extra, quoting
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", quoting=quoting)
    for row in [header, *ROWS]:
        writer.writerows([[*row, *extra]] + ([] if gap is None else [gap]))
    assert pairs(saved(tmp_path, "Set.CSV", (mark + above + text.getvalue()).replace("\n", ending))) == ROWS


@pytest.mark.parametrize("name", ["set.csv", "set.tsv", "set.parquet", "set.json", "set.jsonl"])
@pytest.mark.parametrize("chat", [False, True])
def test_every_format_gives_the_same_problems_under_named_columns(tmp_path, name, chat):
    system = [{"role": "system", "content": "It's so."}]
    prompts = [[*system, {"role": "user", "content": text}] if chat else text for text, _ in ROWS]
    frame, path = pd.DataFrame({"Question": prompts, "Gold": [answer for _, answer in ROWS]}), tmp_path / name
    if name.endswith("sv"):
        frame.to_csv(path, sep="," if name == "set.csv" else "\t")
    elif name == "set.parquet":
        frame.to_parquet(path)
    else:
        frame.to_json(path, orient="records", lines=name == "set.jsonl")
    problems = load_problems(path, prompt_column="question", answer_column="gold")
    assert pairs(problems) == ROWS and problems[0]["prompt"][:-1] == (system if chat else [])


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", CSV + "Add 1, 2 and 3,6\n", "line 7: .*more cells than the header"),
        ("a.csv", CSV + '"Never closed,6\nb,7\n', "line 7: not a valid CSV row"),
        ("a.csv", CSV + "No answer\n", "line 7: `answer`"),
        ("a.csv", CSV + '"[{""role"": ""user"", ""cont",1\n', "line 7: needs .*`problem`"),
        ("a.csv", CSV.encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", "query,gold\na,1\n", "starts with 'query,gold'.*prompt_column"),
        ("a.csv", "prompt,answer,Answer\na,1,2\n", "line 1: two columns"),
        ("a.csv", "prompt,answer\n", "no problems"),
        ("a.csv", "", "no header"),
        ("a.json", '[{"prompt": "a", "answer": "1"},\n{"prompt": "b", "answer": NaN}]', "row 2: `answer`"),
        ("a.jsonl", '\n{"prompt": "a", "answer": "\\frac{1}{2}"}', r"line 2: JSON reads \\frac"),
        ("a.jsonl", '{"prompt": "a", "answer": true}', "It holds True"),
        ("a.json", '{"prompt": {"0": "a"}, "answer": {"0": "1"}}', 'orient="records"'),
        ("a.csv", CSV + "Total,8.5\n", "line 7: 'Total' looks like a spreadsheet's total"),
        ("a.csv", "id,prompt,answer\n1,a,2\nGrand total:,,2\n", "line 3: .*spreadsheet's total"),
        ("a.jsonl", json.dumps({"prompt": CHAT[:3], "answer": "1"}), "line 1: .*ends in the assistant's reply"),
        pytest.param("a.jsonl", CLEAN + "[" * 10**5, "line 3: .*nested too deeply", id="deep line"),
        pytest.param("a.csv", CSV + "[{'role':" + "[" * 10**4 + ",1", "line 7: needs", id="deep cell"),
        ("a.parquet", CSV, "cannot be read as Parquet"),
        ("a.xlsx", CSV, "Save it as one of those"),
    ],
)
def test_a_bad_table_is_refused_with_the_row_and_cause(tmp_path, name, content, complaint):
    with pytest.raises(InputError, match=complaint):
        saved(tmp_path, name, content)


def test_chat_prompts_survive_parquet_and_then_csv(tmp_path):
    messages = [{"role": "system", "content": "} {"}, {"role": "user", "content": "\\frac{1}{2}"}]
    pd.DataFrame({"prompt": [messages], "answer": ["1"]}).to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv")
    assert load_problems(tmp_path / "a.csv") == [{"prompt": messages, "answer": "1"}]


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(513 << 20)
    with pytest.raises(InputError, match="limit is 512 MiB"):
        load_problems(tmp_path / "big.csv")


def test_a_reward_of_ones_own_gets_the_other_columns_and_needs_no_answer(tmp_path):
    rows = '{"prompt": "a", "Limit": 5, "tests": [1.5]}\n{"prompt": "b", "limit": 2.5}\n'
    first, second = saved(tmp_path, "a.jsonl", rows, own_reward=True, prompt_suffix="!")
    assert first == {"prompt": [{"role": "user", "content": "a!"}], "limit": 5, "tests": [1.5]}
    assert (second["limit"], second["tests"]) == (2.5, None)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="no file"):
        load_problems(tmp_path / "typo.jsonl")


def test_a_prompt_fits_up_to_the_last_token():
    tokenizer, problems = AutoTokenizer.from_pretrained(toy.MODEL), load_problems(toy.TRAIN)[:1]
    assert that_fit(problems, tokenizer, context=76 + 48, max_tokens=48) == problems
    with pytest.raises(InputError, match="shortest has 76"):
        that_fit(problems, tokenizer, context=76 + 47, max_tokens=48)


def test_a_suffix_goes_on_the_last_user_message_once(tmp_path):
    problems = saved(tmp_path, "a.jsonl", json.dumps({"prompt": CHAT, "answer": "1"}), prompt_suffix=" Box it.")
    assert [message["content"] for message in problems[0]["prompt"]] == ["Hi.", "Hi.", "Hi.", "Hi. Box it."]
    save_problems(problems, tmp_path / "kept.jsonl")
    assert load_problems(tmp_path / "kept.jsonl", prompt_suffix=" Box it.") == problems
    with pytest.raises(InputError, match=r"line 1: prompt_suffix .* has none"):
        saved(tmp_path, "a.jsonl", json.dumps({"prompt": CHAT[:1], "answer": "1"}), prompt_suffix="!")


def test_a_word_list_may_hold_the_word_total(tmp_path):
    assert pairs(saved(tmp_path, "a.csv", "prompt,answer\nsum,Summe\n")) == [("sum", "Summe")]


def test_an_own_reward_has_answers_in_every_row_or_in_none(tmp_path):
    rows = ['{"prompt": "a"}', '{"prompt": "b", "answer": 1}']
    for line, content in enumerate([rows, rows[::-1]], 1):
        with pytest.raises(InputError, match=f"line {line}: `answer`"):
            saved(tmp_path, "a.jsonl", "\n".join(content), own_reward=True)


cells = st.recursive(
    st.sampled_from([None, True, 1, 2.5, "a", 2**70]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner, min_size=1),
    max_leaves=3,
)


@given(st.lists(cells, min_size=1, max_size=3))
def test_objects_and_other_columns_are_saved_exactly_as_written(tmp_path, column):
    rows = [{"prompt": CHAT[1:2], "answer": {"z": cell, f"k{n}": 1}, "extra": cell} for n, cell in enumerate(column)]
    content = "".join(json.dumps(row) + "\n" for row in rows)
    save_problems(saved(tmp_path, "a.jsonl", content, own_reward=True), tmp_path / "saved.jsonl")
    assert (tmp_path / "saved.jsonl").read_text() == content


def test_a_column_that_is_nested_too_deeply_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: a value is nested more than 32"):
        saved(tmp_path, "a.jsonl", '{"prompt": "a", "tree": ' + "[" * 500 + "]" * 500 + "}", own_reward=True)


OBJECTS = [{"target": 24, "numbers": [3, 8]}, {"people": [{"name": "Al", "knight": True}, {"name": "Bo"}]}]
MIXED = [*OBJECTS, {"target": 2.0, "numbers": None}, {"target": "none"}, {}]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("place", ["data/train.parquet", ""])
def test_objects_come_out_of_parquet_as_they_went_in(tmp_path, as_json, place):
    answers = MIXED if as_json else OBJECTS
    rows = [{"prompt": "a", "reward_model": {"ground_truth": each}, "info": {"id": None}} for each in answers]
    table = datasets.Dataset.from_list(rows, on_mixed_types="use_json") if as_json else pd.DataFrame(rows)
    (tmp_path / "data").mkdir()
    table.to_parquet(tmp_path / "data/train.parquet")
    problems = load_problems(tmp_path / place, own_reward=True)
    assert json.dumps([problem["answer"] for problem in problems]) == json.dumps(answers)
    assert problems[0]["info"] == {"id": None}


def test_json_in_a_csv_cell_stays_text(tmp_path):
    pd.DataFrame({"prompt": "a", "answer": map(json.dumps, MIXED)}).to_csv(tmp_path / "a.csv")
    assert [json.loads(row["answer"]) for row in load_problems(tmp_path / "a.csv", own_reward=True)] == MIXED


@pytest.mark.parametrize("rewards", [{}, {"own_reward": True, "also_boxed": True}])
def test_the_boxed_reward_refuses_an_object_and_the_cure_works(tmp_path, rewards):
    row = json.dumps({"prompt": "a", "answer": OBJECTS[0]})
    with pytest.raises(InputError, match=r"line 1: .*a reward of your own, or set answer_column=answer\.FIELD"):
        saved(tmp_path, "a.jsonl", row, **rewards)
    assert pairs(saved(tmp_path, "a.jsonl", row, answer_column="answer.target", **rewards)) == [("a", "24")]


def test_a_prompt_that_already_holds_a_template_is_warned_of(tmp_path):
    tokenizer, lines = AutoTokenizer.from_pretrained(toy.MODEL), []
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    templated = ["A talk between User and Assistant.\nUser: Make 24.\nAssistant: Let me see.\n<think>", "[INST] Hi"]
    for family in ("qwen2_5", "llama3_2", "gemma3", "gemma4", "phi3_5", "deepseekv3", "gptoss"):
        tokenizer.chat_template = (folder / f"{family}.jinja").read_text()
        templated.append(tokenizer.apply_chat_template(CHAT[1:2], tokenize=False, add_generation_prompt=True))
    clean = ["User: what does this field mean?", "Is a <|b| or <b>|a|</b>?"]
    rows = [json.dumps({"prompt": text, "answer": 1}) for text in templated + clean]
    saved(tmp_path, "a.jsonl", "\n".join(rows), say=lines.append)
    assert len(lines) == 1 and lines[0].startswith("Warning: 9 of the prompts") and "system_prompt" in lines[0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_content_in_parts_loads_unless_one_is_no_text(tmp_path, name):
    def write(*parts):
        frame = pd.DataFrame({"prompt": [[{"role": "user", "content": list(parts)}]], "answer": "1"})
        savers = {"a.jsonl": functools.partial(frame.to_json, orient="records", lines=True)}
        (savers | {"a.parquet": frame.to_parquet, "a.csv": frame.to_csv})[name](tmp_path / name)
        return tmp_path / name

    text = {"type": "text", "text": "Hi. "}
    assert pairs(load_problems(write(text, text), prompt_suffix="Box it.")) == [("Hi. Hi. Box it.", "1")]
    with pytest.raises(InputError, match=r" [12]: only text .*'image'"):
        load_problems(write(text, {"type": "image", "url": "a.png"}))


@pytest.mark.parametrize("column", ["prompt", "answer", "extra"])
def test_half_an_emoji_is_refused_by_line_and_a_whole_one_loads(tmp_path, column):
    whole, half = (json.dumps({"prompt": "a", "answer": "1", column: text}) for text in ("🙂", "a\ud83d"))
    assert "🙂" in str(saved(tmp_path, "a.jsonl", whole, own_reward=True))
    with pytest.raises(InputError, match=r"line 2: '\\ud83d' is half of a character"):
        saved(tmp_path, "a.jsonl", f"{whole}\n{half}", own_reward=True)


@pytest.mark.parametrize("change", ["none", "NFC", "NFKC", "prefix space", "a token of two words"])
def test_the_prompts_kept_are_those_that_fit_when_each_is_tokenised(change, monkeypatch):
    monkeypatch.setattr(lengths, "BATCH", 3)
    tokenizer = AutoTokenizer.from_pretrained(toy.MODEL)
    if change == "prefix space":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=True)]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif change == "a token of two words":
        tokenizer.add_tokens(["a  a"])
    elif change != "none":
        tokenizer.backend_tokenizer.normalizer = getattr(normalizers, change)()
    # Each form of Unicode makes one of the last two longer.
    texts = [piece * times for piece in ("a  ", "1", "é", "<|im_end|>", "\u0958", "\ufdfa") for times in (1, 40)]
    problems = [{"prompt": [{"role": "user", "content": text}]} for text in texts]
    sizes = [len(prompt_ids(tokenizer, problem)) for problem in problems]
    for room in {size - less for size in sizes for less in (0, 1)} - {min(sizes) - 1}:
        fitting = [problem for problem, size in zip(problems, sizes, strict=True) if size <= room]
        assert that_fit(problems, tokenizer, room + 8, 8, most_left_out=1) == fitting


def test_prompts_are_measured_in_tokens_when_tokens_merge():
    pieces = ["a", "b", " ", " ", "  ", "\n", "\t", "\xa0", "\x1c", "'s", "1", "!", "é", "<|im_end|>"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=30)) for _ in range(300)]
    tokenizer = AutoTokenizer.from_pretrained(toy.MODEL).train_new_from_iterator(texts, 600, show_progress=False)
    problems = [{"prompt": [{"role": "user", "content": text}]} for text in texts]
    assert lengths._is_byte_level(tokenizer) and len(tokenizer) > 400
    sizes = [len(prompt_ids(tokenizer, each)) for each in problems]
    for room in set(sizes):
        fitting = [problem for problem, size in zip(problems, sizes, strict=True) if size <= room]
        assert that_fit(problems, tokenizer, room + 8, 8, most_left_out=1) == fitting


def test_a_prompt_that_the_template_refuses_is_named():
    tokenizer = AutoTokenizer.from_pretrained(toy.MODEL)
    tokenizer.chat_template = "{{ raise_exception('No system') if messages[0].role == 'system' else 'x' }}"
    with pytest.raises(InputError, match=r"Problem 301: .*No system"):
        that_fit([{"prompt": CHAT[1:]}] * 300 + [{"prompt": CHAT}], tokenizer, 256, 8)


def test_only_a_large_set_shows_progress(monkeypatch):
    tokenizer, lines = AutoTokenizer.from_pretrained(toy.MODEL), []
    that_fit(load_problems(toy.TRAIN, say=lines.append), tokenizer, 256, 8, say=lines.append)
    assert lines == []
    monkeypatch.setattr(data, "PROGRESS_EVERY", 500)
    monkeypatch.setattr(lengths, "PROGRESS_EVERY", 512)
    that_fit(load_problems(toy.TRAIN, say=lines.append), tokenizer, 256, 8, say=lines.append)
    assert lines == ["Read 500 problems.", "Measured 512 of 553 prompts."]


def test_reading_json_lines_imports_no_large_library():
    code = (
        f"import sys; from lorakit.task.data import *; load_problems({str(toy.TRAIN)!r}, own_reward=True);"
        "assert not {'torch', 'transformers', 'datasets', 'pandas', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_gsm8k_loads_with_no_settings_and_unused_columns_are_named(tmp_path):
    row, lines = {"question": "How many?", "answer": "2*617=<<2*617=1234>>1234\n#### 1,234", "idx": 3}, []
    assert pairs(saved(tmp_path, "a.jsonl", json.dumps(row), say=lines.append)) == [
        ("How many?" + ASK_FOR_BOX, "1,234")
    ]
    assert lines == ["Columns that are not used: idx."]
    named = load_problems(tmp_path / "a.jsonl", prompt_column="question", answer_column="answer")
    assert named == load_problems(tmp_path / "a.jsonl")


def test_any_listed_answer_is_accepted_and_the_column_has_one_type(tmp_path):
    rows = '{"question": "a", "final_answer": "7"}\n{"question": "b", "final_answer": ["$2$", 3]}'
    answers = [problem["answer"] for problem in saved(tmp_path, "a.jsonl", rows)]
    assert answers == [["7"], ["$2$", "3"]]
    assert [is_correct(f"\\boxed{{{n}}}", answers[1]) for n in (2, 3, 4)] == [True, True, False]


def test_an_own_reward_may_have_any_kind_of_answer_in_any_row(tmp_path):
    answers = [False, "no", [], [True, False], [[1, 2], [3]], {}]
    rows = "\n".join(json.dumps({"prompt": "a", "answer": answer}) for answer in answers)
    loaded = [problem["answer"] for problem in saved(tmp_path, "a.jsonl", rows, own_reward=True)]
    assert json.dumps(loaded) == json.dumps(answers)


def test_messages_keep_their_tool_calls(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    result = {"role": "tool", "content": "", "name": "add"}
    (problem,) = load(tmp_path, json.dumps({"prompt": [CHAT[1], call, result], "answer": 1}))
    assert problem["prompt"] == [CHAT[1], call | {"content": ""}, result]


def test_folders_from_save_to_disk(tmp_path):
    dataset = datasets.Dataset.from_list([{"prompt": "a", "answer": "1"}])
    datasets.DatasetDict(test=dataset).save_to_disk(tmp_path)
    assert pairs(load_problems(tmp_path, "test")) == pairs(load_problems(tmp_path / "test")) == [("a", "1")]
    with pytest.raises(InputError, match=r"no split 'train'.*test"):
        load_problems(tmp_path)


def test_a_slice_of_a_file_is_refused_and_one_of_a_data_set_is_taken(tmp_path):
    with pytest.raises(InputError, match=r"read whole.*'train\[:80%\]'.*a file of its own"):
        saved(tmp_path, "a.csv", CSV, split="train[:80%]")
    rows = datasets.Dataset.from_list([{"prompt": "a", "answer": str(number)} for number in range(5)])
    rows.save_to_disk(tmp_path / "saved")
    with pytest.raises(InputError, match="read whole"):
        load_problems(tmp_path / "saved", "train[:80%]")
    rows.to_parquet(tmp_path / "hub/data/train.parquet")
    assert pairs(load_problems(tmp_path / "hub", "train[80%:]")) == [("a", "4")]


def asking(*texts):
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def test_over_a_tenth_of_long_prompts_is_refused_with_the_context_that_fits():
    tokenizer = AutoTokenizer.from_pretrained(toy.MODEL)
    assert len(that_fit(asking(*"123456789", "a" * 300), tokenizer, 256, 8)) == 9
    problems = asking(*"123456", *["a" * 300] * 94)
    enough = len(prompt_ids(tokenizer, problems[-1])) + 8
    with pytest.raises(InputError, match=f"94 of the 100 prompts.*context={enough} fits them all"):
        that_fit(problems, tokenizer, 256, 8)
    assert that_fit(problems, tokenizer, enough, 8) == problems


def test_a_huge_prompt_is_left_out_without_being_tokenised_whole(monkeypatch):
    tokenizer, sizes = AutoTokenizer.from_pretrained(toy.MODEL), []
    encode = tokenizer._encode_plus

    def measured(text, **options):
        sizes.append(len(str(text)))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "_encode_plus", measured)
    problems = asking(*"123456789", "word " * 600_000)
    assert that_fit(problems, tokenizer, 256, 8) == problems[:9] and max(sizes) < 100_000


def test_a_form_feed_is_text(tmp_path):
    text = "The end.\fchapter two\ba"
    assert pairs(load(tmp_path, json.dumps({"prompt": text, "answer": 1}))) == [(text, "1")]


@pytest.mark.parametrize("prompt", ["", None, " ", [{"role": "user", "content": ""}]])
def test_a_prompt_may_be_empty_only_for_an_environment(tmp_path, prompt):
    row = json.dumps({"prompt": prompt, "level": 1})
    problems = saved(tmp_path, "a.jsonl", row, own_reward=True, empty_prompts=True)
    assert problems == [{"prompt": [{"role": "user", "content": ""}], "level": 1}]
    with pytest.raises(InputError, match="line 1: needs"):
        saved(tmp_path, "a.jsonl", row, own_reward=True)


@pytest.mark.parametrize("own_reward", [False, True])
def test_a_tools_column_is_said_not_to_reach_the_model(tmp_path, own_reward):
    lines = []
    saved(tmp_path, "a.csv", "prompt,answer,Tools\na,1,search\n", own_reward=own_reward, say=lines.append)
    assert "The model never sees the column `tools`" in lines[-1]
