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

from lorakit.errors import InputError, RunError
from lorakit.launch import evaluate_run, load_recipe
from lorakit.launch.prepare import prepare
from lorakit.recipe import Recipe
from lorakit.runfolder import ADAPTER_FILES, RunFolder, as_lines, is_complete, read_rows, seal
from lorakit.task import held_out
from lorakit.task.card import model_card
from lorakit.task.held_out import Evaluator, snapshot_folder
from lorakit.task.scores import Try, describe, evaluation_row, is_reliable, pass_at_k, summarise, with_outages_marked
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


def test_a_judges_outage_shows_in_a_sum_but_a_reward_for_a_few_problems_is_no_outage():
    def row(judged):
        terms = [{"judge": 1 if number < judged else None, "rare": None if number else 1} for number in range(16)]
        return evaluation_row([[Try("", 1, 1, "stop", rewards=each)] for each in terms], temperature=1)

    marked = with_outages_marked([row(1), row(16), row(14), row(0)])
    assert [each["reliable"] for each in marked] == [False, True, True, False]


class Scripted(Evaluator):
    """Each snapshot's weights are the rewards that its problems get."""

    failures = 0

    def _tries(self, snapshot):
        if self.failures:
            self.failures -= 1
            raise RunError("The judge is down.")
        return [tries(reward) for reward in json.loads((snapshot / ADAPTER_FILES[1]).read_text())]

    def score(self, attempt, scores):
        for step, score in scores.items():
            folder = snapshot_folder(self._out, step, attempt)
            folder.mkdir(parents=True)
            for name in ADAPTER_FILES:
                (folder / name).write_text(json.dumps(score if isinstance(score, list) else [score] * 2))
            self.submit(folder)
        self.wait()


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return prepare(load_recipe(eval_dataset="toy"), tmp_path_factory.mktemp("prepared")).path


@pytest.fixture
def out(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "RETRY_AFTER_S", 0)
    return shutil.copytree(prepared, tmp_path / "run")


def evaluator(out, resumed_from=0):
    run = RunFolder(out)
    run.rewind(resumed_from)
    made = Scripted(run.recipe, out, "", None)
    made.resume()
    made.wait()
    return made


def best(out):
    assert is_complete(out / "best-adapter")
    return json.loads((out / "best-adapter" / ADAPTER_FILES[1]).read_text())[0]


def recorded(out):
    return {row["step"]: row["reward"] for row in read_rows(out / "eval.jsonl")}


def test_after_a_resume_each_evaluation_appears_once_and_the_best_is_of_those_that_remain(out, caplog):
    first = evaluator(out)
    first.score(1, {0: 0.1, 10: 0.6, 20: 0.4})
    first.failures = 2
    first.score(1, {30: 0.5})
    assert "The evaluation of step 30 failed" in caplog.text
    seal(out / "checkpoint-30")
    first.score(1, {40: 0.9})
    assert best(out) == 0.9
    assert sorted(path.name.split("-")[1] for path in out.glob(".eval/*")) == ["10", "30", "40"]

    second = evaluator(out, 30)
    assert best(out) == 0.6
    second.score(2, {40: 0.7})
    scores = [(row["step"], row["reward"]) for row in read_rows(out / "eval.jsonl")]
    assert scores == [(0, 0.1), (10, 0.6), (20, 0.4), (30, 0.5), (40, 0.7)] and best(out) == 0.7
    assert sorted(row["step"] for row in read_rows(out / "eval_rollouts.jsonl")) == sorted([0, 10, 20, 30, 40] * 2)

    evaluator(out)
    assert not read_rows(out / "eval.jsonl") and not (out / "best-adapter").exists()


def test_an_evaluation_that_fails_once_is_tried_again(out):
    made = evaluator(out)
    made.failures = 1
    made.score(1, {60: 0.8})
    made.require(60)
    assert recorded(out) == {60: 0.8}


def test_a_last_evaluation_that_keeps_failing_fails_the_run_and_a_resume_finishes_it(out):
    made = evaluator(out)
    made.score(1, {0: 0.1})
    made.failures = 2
    seal(out / "checkpoint-60")
    made.score(1, {60: 0.8})
    with pytest.raises(RunError, match="last evaluation failed twice: The judge is down"):
        made.require(60)
    assert recorded(out) == {0: 0.1} and not (out / "best-adapter").exists()

    evaluator(out, 60).require(60)
    assert recorded(out) == {0: 0.1, 60: 0.8} and best(out) == 0.8


def test_a_mostly_unscored_evaluation_makes_no_adapter_the_best(out):
    made, outage = evaluator(out), [1, *[None] * 15]
    made.score(1, {0: 0.1, 10: outage})
    assert not (out / "best-adapter").exists()
    made.score(1, {20: 0.05})
    assert best(out) == 0.1
    made.score(1, {30: 0.5, 40: outage})
    assert best(out) == 0.5
    assert [row["reliable"] for row in read_rows(out / "eval.jsonl")] == [True, False, True, True, False]


def test_an_older_runs_unreliable_best_is_not_passed_off_as_another_step(out):
    evaluator(out).score(1, {0: 0.1, 10: 0.5, 20: 0.9})
    rows = [{"step": step, "reward": reward, "unscored": 0.9 * (step == 20)} for step, reward in recorded(out).items()]
    (out / "eval.jsonl").write_text(as_lines(rows))
    shutil.rmtree(out / ".eval")
    evaluator(out, 20)
    assert not (out / "best-adapter").exists()


def test_the_card_gives_the_scores_and_a_recipe_that_loads_but_nothing_private(out):
    evaluator(out).score(1, {0: 0.25, 60: 0.75})
    run = RunFolder(out).about
    run["recipe"] |= {"model": "org/base", "dataset": "/private/sums.csv", "prompt_suffix": '\n"\\boxed{}" 🙂'}
    run["recipe"] |= {"replica_urls": ["http://private:1"], "target_modules": ["q_proj"], "fast_step": True}
    RunFolder(out).update(**run)
    card = ModelCard(model_card(RunFolder(out), 60))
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
    assert rows[0]["per_problem"] == [1, 0] and rows[0]["reliable"]
    for arguments, complaint in [
        (command, "already exists"),
        (command[:2], "--dataset"),
        ([*command[:4], "--adapter", "final"], "It has base, checkpoint-2"),
    ]:
        assert main(arguments) == 2 and complaint in capsys.readouterr().err


def test_eval_never_scores_a_problem_that_the_run_trained_on(out, tmp_path):
    seen, unseen = (read_rows(out / name)[0] for name in ("problems.jsonl", "eval_problems.jsonl"))
    (tmp_path / "mixed.jsonl").write_text(f"{json.dumps(seen)}\n{json.dumps(unseen)}")
    (row,) = evaluate_run(out, tmp_path / "mixed.jsonl", eval_samples=1)
    assert row["problems"] == 1 and row["per_problem"] == [None, row["reward"]]
    with pytest.raises(InputError, match="trained on every one of these problems"):
        evaluate_run(out, out / "problems.jsonl", prompt_suffix=" Now.")
