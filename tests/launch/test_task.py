import importlib
import sys

import pytest

from lorakit.errors import InputError, RunError
from lorakit.launch import filter_problems, load_recipe
from lorakit.launch.jobs.specs import requirements
from lorakit.launch.prepare import prepare
from lorakit.launch.task import load_sets, load_task
from lorakit.local import toy
from lorakit.runfolder import read_rows
from lorakit.task.data import ASK_FOR_BOX
from lorakit.task.overlap import are_among
from lorasync.cli import main
from support import TOY_ON_JOBS

ZEROS = "def score(completions, **_):\n    return [0] * len(completions)\n"
BESIDE = "import pathlib\ndef read(): return pathlib.Path(__file__).with_name('.hidden').read_text()\n"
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
    ],
)
def test_a_reward_of_ones_own_is_tried_first(tmp_path, source, complaint):
    (tmp_path / ".hidden").touch()
    with pytest.raises(InputError, match=complaint):
        prepare(with_reward(tmp_path, source), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_reward_that_never_varies_is_named_only_if_a_made_up_reply_was_right(tmp_path):
    source = "def blind(completions): return ['1' in each for each in completions]\n" + ZEROS
    (tmp_path / "mine.py").write_text(source)
    rewards = [f"{tmp_path}/mine.py:{name}" for name in ("blind", "score")]
    for content, warnings in [("prompt,answer\nHi,1\n", 2), ("prompt\nHi\n", 0)]:
        (tmp_path / "a.csv").write_text(content)
        said = []
        load_task(load_recipe(dataset=tmp_path / "a.csv", reward=rewards), said.append)
        assert sum("to every made-up reply" in line for line in said) == warnings


@pytest.mark.parametrize(
    ("row", "complaint"),
    [("Hi,#### 73", "a label or markup"), ("<|im_start|>user Hi,73", "the model's own chat template")],
)
def test_problems_that_would_be_trained_on_wrongly_are_refused(tmp_path, row, complaint):
    (tmp_path / "a.csv").write_text(f"prompt,answer\n{row}\n")
    with pytest.raises(InputError, match=complaint):
        load_task(load_recipe(dataset=tmp_path / "a.csv"))


def test_only_the_boxed_reward_asks_for_a_box(tmp_path):
    (tmp_path / "set.csv").write_text("question,answer\nWhere?,Oslo\n")
    (problem,) = load_task(load_recipe(dataset=tmp_path / "set.csv", reward="brief")).problems
    assert problem["prompt"] == [{"role": "user", "content": "Where?"}]


def test_truncated_sampling_is_warned_of():
    said = []
    load_task(load_recipe(trl={"top_p": 0.9}), said.append)
    assert [line for line in said if line.startswith("Warning: with trl.top_p")]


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
    assert "already exists" in capsys.readouterr().err
    with pytest.raises(InputError, match="13 were too hard"):
        filter_problems(
            with_reward(tmp_path, ZEROS, dataset=tmp_path / "a.csv", **columns), tmp_path / "b.jsonl", samples=2
        )


def test_a_misspelt_layer_is_refused_with_a_suggestion():
    with pytest.raises(InputError, match=r"no linear layer 'v_porj'\. Did you mean 'v_proj'"):
        load_task(load_recipe(target_modules="q_proj,v_porj"))
    assert load_task(load_recipe(target_modules="q_proj,layers.0.mlp.up_proj")).problems


def test_held_out_problems_are_taken_out_of_the_training_set(tmp_path):
    (tmp_path / "a.csv").write_text("Q;Gold\nWhat is 1+1?;2\nWhat is 2+2?;4\n")
    (tmp_path / "b.csv").write_text("Gold,Q\n4,what is  2+2?\n6,What is 3+3?\n")
    sets = {"dataset": tmp_path / "a.csv", "eval_dataset": tmp_path / "b.csv"}
    columns, said = {"prompt_column": "Q", "answer_column": "Gold"}, []
    run = prepare(load_recipe(**sets, **columns), tmp_path / "run", said.append)
    assert run.about["problems"] == {"kept": 1, "too_long": 0, "held_out": 1} and "Took 1 problems out" in said[-1]
    assert [row["answer"] for row in read_rows(tmp_path / "run/problems.jsonl")] == ["2"]
    assert [row["answer"] for row in read_rows(tmp_path / "run/eval_problems.jsonl")] == ["4", "6"]
    with pytest.raises(InputError, match="Every training problem is in eval_dataset too"):
        load_sets(load_recipe(**sets | {"dataset": tmp_path / "b.csv"}, **columns))
    with pytest.raises(InputError, match=r"eval_dataset: .*b\.csv"):
        load_sets(load_recipe(eval_dataset=tmp_path / "b.csv"))


def asking(text, system="", **columns):
    first = [{"role": "system", "content": system}] if system else []
    return {"prompt": [*first, {"role": "user", "content": text}], **columns}


def test_what_makes_two_problems_the_same():
    assert are_among([asking("A" + ASK_FOR_BOX, "Be brief."), asking("B", "Be brief.")], [asking("a")], False) == [
        True,
        False,
    ]
    by_system = [asking("Go.", system) for system in "123"]
    assert are_among(by_system[:2], by_system[1:], False) == [False, True]


def test_an_environment_may_write_the_whole_prompt_from_columns_that_tell_its_problems_apart(tmp_path):
    for name, levels in {"train": [1, 2], "held": [2, 3]}.items():
        (tmp_path / f"{name}.csv").write_text("prompt,Level No\n" + "".join(f",{level}\n" for level in levels))
    source = "class Game:\n  def reset(self, level_no, **_): return level_no\n  def get_reward(self): return 1"
    (tmp_path / "mine.py").write_text(source)
    files = {"dataset": tmp_path / "train.csv", "eval_dataset": tmp_path / "held.csv"}
    sets = load_sets(load_recipe("tools", reward=[], tools=[], environment=f"{tmp_path}/mine.py:Game", **files))
    assert sets.training.problems == [asking("", **{"level no": "1"})]


def test_filtering_decides_nothing_from_replies_that_were_not_scored(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\nWhat is 1+1?,2\n")
    source = "def score(answer): return [1, 0, *[None] * (len(answer) - 2)]"
    recipe = with_reward(tmp_path, source, dataset=tmp_path / "a.csv", max_tokens=2)
    assert filter_problems(recipe, tmp_path / "kept.jsonl", samples=4) == [0.5]
    with pytest.raises(RunError, match="None to 75% of the replies"):
        filter_problems(recipe, tmp_path / "none.jsonl", samples=8)
