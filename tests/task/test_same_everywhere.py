"""A reward that runs the model's code in a child process, through the commands that a user gives."""

import json

import pytest

from lorakit.local import toy
from lorakit.runfolder import read_rows
from lorasync.cli import main

# All the code that the toy can write is the number in its box.
REWARDS = """
import multiprocessing, re, subprocess, sys

def programs(completion_texts, answer):
    boxes = [re.findall(r"boxed{([1-9][0-9]*)}", text) or ["None"] for text in completion_texts]
    return [f"raise SystemExit({box[-1]} != {gold})" for box, gold in zip(boxes, answer)]

def run(program):
    exec(program)

def in_a_process(completion_texts, answer):
    context = multiprocessing.get_context("spawn")  # what a Mac does by default, and the harder case
    children = [context.Process(target=run, args=(each,)) for each in programs(completion_texts, answer)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode == 0 for child in children]

def in_a_subprocess(completion_texts, answer):
    return [not subprocess.call([sys.executable, "-S", "-c", each]) for each in programs(completion_texts, answer)]
"""
NAMES = ("in_a_process", "in_a_subprocess")
RECIPE = """
dataset = "sums.jsonl"
eval_dataset = "held_out.jsonl"
reward = ["boxed", "checks.py:in_a_process", "checks.py:in_a_subprocess"]
transport = "direct"
steps = 1
group_size = 4
accumulation = 3
in_flight = 8
lookahead = 1
max_staleness = 1
eval_samples = 1
keep_rollouts = "all"
"""


def assert_all_agree_with_boxed(rewards):
    assert {each["boxed"] for each in rewards} != {0}
    assert all(each[name] == each["boxed"] for each in rewards for name in NAMES)


def terms(row):
    return {key.removeprefix("rewards/"): value for key, value in row.items()}


@pytest.mark.slow
def test_it_scores_the_same_in_try_training_and_eval(tmp_path, monkeypatch, capsys, shared_replica):
    monkeypatch.chdir(tmp_path)
    lines = toy.HELD_OUT.read_text().splitlines(keepends=True)
    (tmp_path / "sums.jsonl").write_text("".join(lines[:32]))
    (tmp_path / "held_out.jsonl").write_text("".join(lines[24:32]))
    (tmp_path / "checks.py").write_text(REWARDS)
    servers = "".join(f"{key} = {json.dumps(value)}\n" for key, value in shared_replica.items())
    (tmp_path / "mine.toml").write_text(RECIPE + servers)

    assert main(["try", "mine.toml", "--problems", "2"]) == 0
    means = [line.split(": ") for line in capsys.readouterr().out.partition("Mean reward")[2].splitlines()[1:4]]
    assert_all_agree_with_boxed([{name.strip(): float(mean) for name, mean in means}])

    assert main(["run", "mine.toml", "--out", "run"]) == 0
    rollouts, evaluated = (read_rows(tmp_path / "run" / name) for name in ("rollouts.jsonl", "eval_rollouts.jsonl"))
    assert_all_agree_with_boxed([row["rewards"] for row in rollouts])
    assert_all_agree_with_boxed([row["rewards"] for row in evaluated])
    assert not {row["prompt"] for row in rollouts} & {row["prompt"] for row in evaluated}

    assert main(["eval", "run", "--adapter", "final-adapter", "--out", "scores.jsonl"]) == 0
    assert_all_agree_with_boxed([terms(row) for row in read_rows(tmp_path / "scores.jsonl")])
