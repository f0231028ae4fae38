import csv
import io
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lorasync.errors import InputError
from lorasync.local import toy
from lorasync.task.data import ASK_FOR_BOX, load_problems, that_fit

CLEAN = '{"prompt": "Café?", "answer": "007"}\n{"prompt": "b\u2028c", "answer": 1.50}\n'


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
        (CLEAN + '{"question": "a", "answer": "1"}', "line 3: needs `problem`.*question"),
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
        ("a.csv", CSV + '"[{""role"": ""user"", ""cont",1\n', "line 7: needs `problem`"),
        ("a.csv", CSV.encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", "question,gold\na,1\n", "starts with 'question,gold'.*prompt_column"),
        ("a.csv", "prompt,answer,Answer\na,1,2\n", "line 1: two columns"),
        ("a.csv", "prompt,answer\n", "no problems"),
        ("a.csv", "", "no header"),
        ("a.json", '[{"prompt": "a", "answer": "1"},\n{"prompt": "b", "answer": NaN}]', "row 2: `answer`"),
        ("a.jsonl", '\n{"prompt": "a", "answer": "\\frac{1}{2}"}', r"line 2: JSON reads \\frac"),
        ("a.jsonl", '{"prompt": "a", "answer": true}', "It holds True"),
        ("a.json", '{"prompt": {"0": "a"}, "answer": {"0": "1"}}', 'orient="records"'),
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
    assert datasets.Dataset.from_list([first, second])["tests"] == [[1.5], None]
    with pytest.raises(InputError, match="line 3: `limit` must have one type"):
        saved(tmp_path, "a.jsonl", rows + '{"prompt": "c", "limit": "none"}', own_reward=True)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="no file"):
        load_problems(tmp_path / "typo.jsonl")


def test_a_prompt_fits_up_to_the_last_token():
    tokenizer, problems = AutoTokenizer.from_pretrained(toy.MODEL), load_problems(toy.TRAIN)[:1]
    assert that_fit(problems, tokenizer, context=76 + 48, max_tokens=48) == problems
    with pytest.raises(InputError, match="shortest has 76"):
        that_fit(problems, tokenizer, context=76 + 47, max_tokens=48)
