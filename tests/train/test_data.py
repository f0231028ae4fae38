import json

import datasets
import pytest
from transformers import AutoTokenizer

from lorasync.errors import InputError
from lorasync.local import toy
from lorasync.train.data import ASK_FOR_BOX, load_problems, that_fit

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


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="no file"):
        load_problems(tmp_path / "typo.jsonl")


def test_a_prompt_fits_up_to_the_last_token():
    tokenizer, problems = AutoTokenizer.from_pretrained(toy.MODEL), load_problems(toy.TRAIN)[:1]
    assert that_fit(problems, tokenizer, context=76 + 48, max_tokens=48) == problems
    with pytest.raises(InputError, match="shortest has 76"):
        that_fit(problems, tokenizer, context=76 + 47, max_tokens=48)
