import importlib
import pickle
import sys

import pytest

from lorasync.cli import main
from lorasync.errors import InputError
from lorasync.launch import filter_problems, load_recipe
from lorasync.launch.jobs.specs import requirements
from lorasync.launch.prepare import prepare
from lorasync.launch.task import load_task
from lorasync.local import toy
from lorasync.runfolder import read_rows
from support import TOY_ON_JOBS

ZEROS = "def score(completions, **_):\n    return [0] * len(completions)\n"


def with_reward(tmp_path, source, preset="laptop", **settings):
    (tmp_path / "mine.py").write_text(source)
    return load_recipe(preset, reward=f"{tmp_path}/mine.py:score", **settings)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def other(): ...", "no function score"),
        ("def score(:", "SyntaxError"),
        ("def score(completions): return [1, 1]", "unexpected keyword"),
        ("def score(**_): return [1]", "one number for each"),
        ("def score(**_): return 1.0", "one number for each"),
        ("def score(answer, **_): return [float('nan') for _ in answer]", "one number for each"),
        ("def score(completions, **_): return [len(c[0]['content'].split()[0]) for c in completions]", "IndexError"),
        ("import helpers\n" + ZEROS, "its neighbour helpers"),
    ],
)
def test_a_reward_of_ones_own_is_tried_first(tmp_path, source, complaint):
    (tmp_path / "helpers.py").touch()
    with pytest.raises(InputError, match=complaint):
        prepare(with_reward(tmp_path, source), tmp_path / "run")
    assert not (tmp_path / "run").exists()


async def test_an_async_reward_with_a_dataclass_works_and_pickles_after_use(tmp_path):
    source = (
        "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass A:\n  a: int\nasync "
    )
    reward = load_task(with_reward(tmp_path, source + ZEROS)).reward
    assert pickle.loads(pickle.dumps(reward))(completions=[1, 2]) == [0, 0]


def test_a_package_that_the_job_would_lack_is_named_before_the_launch(tmp_path):
    source = "import re, math_verify, sympy, psutil\nfrom lorasync.task.reward import is_correct\n" + ZEROS
    with pytest.raises(InputError, match="--set pip_packages=psutil"):
        load_task(with_reward(tmp_path, source, TOY_ON_JOBS))
    recipe = with_reward(tmp_path, source, TOY_ON_JOBS, pip_packages="psutil>=7,<9")
    assert load_task(recipe).problems and requirements(recipe).endswith("\npsutil>=7,<9\n")
    with pytest.raises(InputError, match="pip_packages"):
        load_recipe(pip_packages=["--index-url=elsewhere"])


def test_a_function_is_taken_from_its_file_or_gets_an_instruction(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(ZEROS)
    monkeypatch.syspath_prepend(tmp_path)
    assert load_recipe(reward=importlib.import_module("my_rewards").score).reward == f"{tmp_path}/my_rewards.py:score"
    del sys.modules["my_rewards"]
    cell = {"__name__": "__main__"}
    exec(ZEROS, cell)
    for function in (cell["score"], lambda **_: []):
        with pytest.raises(InputError, match=r"%%writefile reward\.py.*reward\.py:score"):
            load_recipe(reward=function)


def test_prompts_that_never_ask_for_a_box_get_a_warning(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"prompt": [{"role": "system", "content": "Hi"}, {"role": "user", "content": "1+1"}], "answer": 2}'
    )
    for dataset, warned in ((tmp_path / "a.jsonl", True), ("toy", False)):
        said = []
        load_task(load_recipe(dataset=dataset), said.append)
        assert ("prompt_suffix" in said[0]) == warned


def test_filtering_keeps_what_is_sometimes_solved_under_the_same_columns(tmp_path, capsys):
    sums = [(row["prompt"][0]["content"], row["answer"]) for row in read_rows(toy.HELD_OUT)[:12]]
    rows = [("Question", "Gold"), *sums, (sums[0][0], "impossible")]
    (tmp_path / "a.csv").write_text("".join(f"{question};{gold}\n" for question, gold in rows))
    columns = {"prompt_column": "Question", "answer_column": "Gold"}
    rates = filter_problems(load_recipe(dataset=tmp_path / "a.csv", **columns), tmp_path / "kept.jsonl", samples=8)
    kept = load_task(load_recipe(dataset=tmp_path / "kept.jsonl", **columns)).problems
    expected = [gold for (_, gold), rate in zip(rows[1:], rates, strict=True) if 0.2 <= rate <= 0.8]
    assert rates[-1] == 0 and max(rates) > 0.8 and [problem["answer"] for problem in kept] == expected != []

    assert main(["filter", "laptop", "--out", str(tmp_path / "kept.jsonl")]) == 2  # it is never overwritten
    assert "a new .jsonl file" in capsys.readouterr().err
    with pytest.raises(InputError, match="13 were too hard"):
        filter_problems(
            with_reward(tmp_path, ZEROS, dataset=tmp_path / "a.csv", **columns), tmp_path / "b.jsonl", samples=2
        )
