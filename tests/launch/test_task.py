import importlib
import pickle
import sys

import pytest

from lorakit.errors import InputError
from lorakit.launch import filter_problems, load_recipe
from lorakit.launch.jobs.specs import requirements
from lorakit.launch.prepare import prepare
from lorakit.launch.task import load_task
from lorakit.local import toy
from lorakit.runfolder import read_rows
from lorasync.cli import main
from support import TOY_ON_JOBS

ZEROS = "def score(completions, **_):\n    return [0] * len(completions)\n"
BESIDE = "import pathlib\ndef read(): return pathlib.Path(__file__).with_name('.hidden').read_text()\n"
SIGNAL = "import signal\ndef parse(): return int(signal.signal(signal.SIGALRM, signal.SIG_DFL))\n"  # as math-verify's
HIDING = """def score(completions, **_):
    try:
        return [%s + len(c[0]["content"]) for c in completions]
    except Exception:
        return [0] * len(completions)
"""


def with_reward(tmp_path, source, preset="laptop", **settings):
    (tmp_path / "mine.py").write_text(source)
    return load_recipe(preset, reward=f"{tmp_path}/mine.py:score", **settings)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def other(): ...", "no function score"),
        ("def score(:", "SyntaxError"),
        ("def score(completions, trainer_state): ...", "it wants trainer_state"),
        ("def score(**_): return [1]", "one number for each"),
        ("def score(**_): return 1.0", "one number for each"),
        ("def score(answer, **_): return [float('nan') for _ in answer]", "one number for each"),
        ("def score(completions, **_): return [len(c[0]['content'].split()[0]) for c in completions]", "IndexError"),
        ("import absent_helpers\n" + ZEROS, "No module named 'absent_helpers'"),
        ("def score(answer, **_): return [float('-inf') for _ in answer]", "finite or None"),
        ("def score(answer, **_): return answer", "one number for each"),
        ("def score(answer, **_): return [[0, 0, 0, 0][n] for n in range(len(answer))]", 'mine.py", line 1'),
        ("import os\ndef score(**_): os.abort()", "ended by signal 6"),
        (BESIDE + "def score(answer, **_): return [len(read()) for _ in answer]", "no hidden ones"),
        (BESIDE + HIDING % "len(read())", "every reply gets 0.0"),
        (SIGNAL + "def score(answer, **_): return [parse() for _ in answer]", "main thread"),
        (SIGNAL + HIDING % "parse()", "every reply gets 0.0"),
    ],
)
def test_a_reward_of_ones_own_is_tried_first(tmp_path, source, complaint):
    (tmp_path / ".hidden").touch()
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
    source = "import re, math_verify, sympy, psutil\nfrom lorakit.task.reward import is_correct\n" + ZEROS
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


def test_a_misspelt_layer_is_refused_with_a_suggestion():
    with pytest.raises(InputError, match=r"no linear layer 'v_porj'\. Did you mean 'v_proj'"):
        load_task(load_recipe(target_modules="q_proj,v_porj"))
    assert load_task(load_recipe(target_modules="q_proj,layers.0.mlp.up_proj")).problems


def test_held_out_problems_load_as_training_data_does_and_shared_ones_are_reported(tmp_path):
    (tmp_path / "a.csv").write_text("Q;Gold\nWhat is 1+1?;2\nWhat is 2+2?;4\n")
    (tmp_path / "b.csv").write_text(f"Gold,Q\n4,what is  2+2?\n6,What is 3+3?\n8,{'long ' * 99}\n")
    sets = {"dataset": tmp_path / "a.csv", "eval_dataset": tmp_path / "b.csv"}
    said = []
    run = prepare(load_recipe(**sets, prompt_column="Q", answer_column="Gold"), tmp_path / "run", said.append)
    assert run["held_out"] == {"kept": 2, "too_long": 1, "also_in_training": 1}
    assert "1 of the 2 held-out problems are in the training set too" in said[-1]
    assert [row["answer"] for row in read_rows(tmp_path / "run/eval_problems.jsonl")] == ["4", "6"]
    with pytest.raises(InputError, match=r"eval_dataset: .*b\.csv"):
        prepare(load_recipe(eval_dataset=tmp_path / "b.csv"), tmp_path / "other")
