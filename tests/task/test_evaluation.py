import itertools
import json
import math
import shutil
import tomllib
from statistics import mean

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from lorakit.errors import RewardError
from lorakit.launch import load_recipe
from lorakit.launch.prepare import prepare
from lorakit.recipe import Recipe
from lorakit.runfolder import is_complete, read_rows, read_run, seal, write_json
from lorakit.task.card import ADAPTER_FILES, model_card
from lorakit.task.evaluator import Evaluator, snapshot_folder
from lorakit.task.scores import Try, describe, evaluation_row, is_reliable, pass_at_k, summarise
from lorakit.task.user_reward import CheckedReward
from lorasync.cli import main
from support import ROOT


def tries(*rewards):
    return [Try("text", reward, 10, "stop" if reward else "length") for reward in rewards]


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_try(right, k):
    k = min(k, len(right))
    assert pass_at_k(len(right), sum(right), k) == pytest.approx(mean(map(any, itertools.combinations(right, k))))


def test_a_summary_by_hand():
    row = summarise([tries(1, 1, 1), tries(0, 0, 0), tries(1, 0, None)])
    expected = {"reward": 0.5, "reward_se": 0.5 / math.sqrt(3), "pass@1": 4 / 9, "pass@2": 5 / 9, "pass@3": 2 / 3}
    expected |= {"length": 10, "cut_off": 5 / 9, "broken_off": 0, "unscored": 1 / 9, "problems": 3, "samples": 3}
    assert row.pop("reliable") and row == pytest.approx(expected)
    assert summarise([tries(1)])["reward_se"] is None


def test_a_mostly_unscored_evaluation_is_marked_and_each_problem_has_its_mean():
    row = evaluation_row([tries(1, 0), *[tries(None, None)] * 15], temperature=1)
    assert row["per_problem"] == [0.5, *[None] * 15]
    assert row["reliable"] is False and "94% unscored: UNRELIABLE" in describe(row)
    assert [is_reliable(older) for older in ({"unscored": 0.9}, {"unscored": 0.1}, {})] == [False, True, True]


@pytest.mark.parametrize("value", [-math.inf, math.inf, "1", [1]])
def test_a_reward_that_cannot_be_trained_on_names_itself_and_the_problem(value):
    reward = CheckedReward(lambda **_: [0, value], "mine.py:score")
    with pytest.raises(RewardError, match=r"mine\.py:score failed on the problem 'What\?'"):
        reward(prompts=[[{"role": "user", "content": "What?"}]] * 2, completions=[[], []])


def test_none_and_nan_leave_a_reply_unscored_in_training():
    assert CheckedReward(lambda **_: [None, math.nan, True], "x")(completions=[[], [], []]) == [None, None, 1.0]


class Scripted(Evaluator):
    """Each snapshot's weights are the score that it gets."""

    def _tries(self, snapshot):
        return [tries(float((snapshot / ADAPTER_FILES[1]).read_text()))] * 2

    def score(self, attempt, scores):
        for step, score in scores.items():
            folder = snapshot_folder(self._out, step, attempt)
            folder.mkdir(parents=True)
            for name in ADAPTER_FILES:
                (folder / name).write_text(str(score))
            self.submit(folder)
        self.wait()


@pytest.fixture
def out(tmp_path):
    prepare(load_recipe(eval_dataset="toy"), tmp_path)
    return tmp_path


def evaluator(out, resumed_from):
    made = Scripted(Recipe(**read_run(out)["recipe"]), out, "")
    made.resume(resumed_from)
    made.wait()
    return made


def best(out):
    assert is_complete(out / "best-adapter")
    return float((out / "best-adapter" / ADAPTER_FILES[1]).read_text())


def test_after_a_resume_each_evaluation_appears_once_and_the_best_is_of_those_that_remain(out, caplog):
    first = evaluator(out, None)
    first.score(1, {0: 0.1, 10: 0.6, 20: 0.4, 30: "not yet"})
    assert "The evaluation of step 30 failed" in caplog.text
    seal(out / "checkpoint-30")
    first.score(1, {40: 0.9})
    assert best(out) == 0.9
    assert sorted(path.name.split("-")[1] for path in out.glob(".eval/*")) == ["10", "30", "40"]

    (snapshot_folder(out, 30, 1) / ADAPTER_FILES[1]).write_text("0.50000")  # as long as it was
    second = evaluator(out, 30)
    assert best(out) == 0.6
    second.score(2, {40: 0.7})
    scores = [(row["step"], row["reward"]) for row in read_rows(out / "eval.jsonl")]
    assert scores == [(0, 0.1), (10, 0.6), (20, 0.4), (30, 0.5), (40, 0.7)] and best(out) == 0.7
    assert sorted(row["step"] for row in read_rows(out / "eval_rollouts.jsonl")) == sorted([0, 10, 20, 30, 40] * 2)

    evaluator(out, None)
    assert not read_rows(out / "eval.jsonl") and not (out / "best-adapter").exists()


def test_the_card_gives_the_scores_and_a_recipe_that_loads_but_nothing_private(out):
    evaluator(out, None).score(1, {0: 0.25, 60: 0.75})
    run = read_run(out)
    run["recipe"] |= {"model": "org/base", "dataset": "/private/sums.csv", "prompt_suffix": '\n"\\boxed{}" 🙂'}
    run["recipe"] |= {"replica_urls": ["http://private:1"], "target_modules": ["q_proj"], "fast_step": True}
    write_json(out / "run.json", run)
    card = ModelCard(model_card(out, 60))
    assert card.data.base_model == "org/base" and "private" not in card.content
    assert "| The base model | 0.250 |" in card.text and "| This adapter | 0.750 |" in card.text
    settings = tomllib.loads(card.text.split("```toml")[1].split("```")[0])
    assert Recipe(**settings) == Recipe(**run["recipe"] | {"dataset": "sums.csv", "replica_urls": []})


def test_the_eval_command_scores_every_adapter_and_leaves_the_run_alone(tmp_path, capsys):
    out = shutil.copytree(ROOT / "tests/stored/format-1-whole", tmp_path / "run")
    (tmp_path / "other.csv").write_text("Q,answer\nWhat is 111+222?,333\nWhat is 111+222?,0\n")
    before = sorted(out.rglob("*"))
    command = ["eval", str(out), "--dataset", str(tmp_path / "other.csv"), "--set", "prompt_column=Q"]
    command += ["--set", "eval_temperature=0", "--out", str(tmp_path / "scores.jsonl")]
    assert main(command) == 0 and sorted(out.rglob("*")) == before
    rows = [json.loads(line) for line in (tmp_path / "scores.jsonl").read_text().splitlines()]
    assert [(row["adapter"], row["reward"]) for row in rows] == [
        (name, 0.5) for name in ("base", "checkpoint-2", "checkpoint-4", "final-adapter")
    ]
    for arguments, complaint in [
        (command, "a new .jsonl file"),
        (command[:2], "--dataset"),
        ([*command[:4], "--adapter", "final"], "It has base, checkpoint-2"),
    ]:
        assert main(arguments) == 2 and complaint in capsys.readouterr().err
