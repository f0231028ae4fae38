"""Which runs are ranked, and what the report says of their difference."""

import shutil

import pytest

from lorakit.analysis import load_run
from lorakit.analysis.comparison import comparisons
from lorakit.analysis.sweep import Sweep
from support.made_up_run import replace_problems, scored_run, solving


def compared(*folders):
    sweep = Sweep([load_run(folder) for folder in folders])
    return sweep, "\n".join(map(str, comparisons(sweep)))


def with_own_reward(out, solved, code, project, **settings):
    scored_run(out, solving(solved), reward=f"{project}/reward.py:score", dataset=f"{project}/data.csv", **settings)
    (out / "reward.py").write_text(code)
    return out


def test_one_seed_a_row_gets_an_interval_its_limit_and_no_promise_of_a_spread(tmp_path):
    low, close, high = (scored_run(tmp_path / f"{n}", solving(n), rank=n) for n in (50, 54, 70))
    sweep, text = compared(low, high)
    assert "yes, 70 scores higher" in text and "cannot show that a setting is the cause" in text
    assert "70 scored 0.200 above 50 on the same 100 held-out problems (95% interval +0.110 to +0.290)" in text
    assert "±" not in sweep.caption() + sweep.table().to_string()
    assert "not shown, it is within noise" in compared(low, close)[1]
    assert "all 3 pairs" in compared(low, close, high)[1]


@pytest.mark.parametrize(("first", "real"), [((69, 70, 71), True), ((45, 70, 95), False)])
def test_the_spread_between_seeds_counts(tmp_path, first, real):
    rows = {1: first, 4: (49, 50, 51)}
    folders = [
        scored_run(tmp_path / f"{rank}-{seed}", solving(solved), rank=rank, seed=seed)
        for rank, row in rows.items()
        for seed, solved in enumerate(row)
    ]
    sweep, text = compared(*folders)
    assert "rank=1 scored 0.200 above rank=4" in text and ("more than noise" in text) == real
    assert "spread between them" in text and "One seed" not in text and "±" in sweep.caption()


def test_a_copy_of_a_run_is_not_a_second_seed(tmp_path):
    first, second = scored_run(tmp_path / "a", solving(70)), scored_run(tmp_path / "b", solving(50), rank=4)
    assert "One seed a side" in compared(first, shutil.copytree(first, tmp_path / "copy"), second)[1]


def test_two_seeds_of_one_recipe_are_compared_with_each_other(tmp_path):
    text = compared(scored_run(tmp_path / "a", solving(50)), scored_run(tmp_path / "b", solving(52), seed=1))[1]
    assert "b scored 0.020 above a" in text and "within noise" in text


def test_an_edited_reward_or_held_out_set_is_said_and_not_ranked(tmp_path):
    first = with_own_reward(tmp_path / "a", 50, "lenient", "/project")
    edited = with_own_reward(tmp_path / "b", 90, "strict", "/project")
    sweep, text = compared(first, edited)
    assert text.startswith("The runs differ in: reward") and "above" not in text
    assert sweep.settings["reward"] == ["…/reward.py:score (version 1)", "…/reward.py:score (version 2)"]

    other_test = with_own_reward(tmp_path / "c", 90, "lenient", "/project")
    replace_problems(other_test / "eval_problems.jsonl", ["1 + 1", "9 + 9"])
    text = compared(first, other_test)[1]
    assert text.startswith("The runs differ in: held-out problems") and "above" not in text


def test_other_training_problems_are_said_and_the_held_out_scores_still_compared(tmp_path):
    first, second = scored_run(tmp_path / "a", solving(50)), scored_run(tmp_path / "b", solving(90))
    replace_problems(second / "problems.jsonl", ["1 + 1"])
    text = compared(first, second)[1]
    assert "training rewards cannot be compared" in text and "yes, b scores higher" in text


def test_a_moved_project_a_shuffle_and_a_system_prompt_leave_the_problems_the_same(tmp_path):
    first = with_own_reward(tmp_path / "a", 50, "same", "/home/me/project")
    moved = with_own_reward(tmp_path / "b", 52, "same", "/mnt/renamed", seed=1)
    replace_problems(moved / "problems.jsonl", ["2 + 2", "1 + 1"])
    prompted = with_own_reward(tmp_path / "c", 90, "same", "/mnt/renamed", system_prompt="Think.")
    sweep, text = compared(first, moved, prompted)
    assert [row.places for row in sweep.rows] == [[0, 1], [2]]
    assert "differ in" not in text and "yes, system_prompt=Think. scores higher" in text


@pytest.mark.parametrize(
    ("final", "cell"), [(None, "none at the last step"), ([1.0] * 10 + [None] * 90, "mostly unscored")]
)
def test_a_run_without_a_sound_last_score_has_none_in_the_table_and_is_not_ranked(tmp_path, final, cell):
    sound, failed = scored_run(tmp_path / "a", solving(10)), scored_run(tmp_path / "b", final, rank=4)
    sweep, text = compared(sound, failed)
    assert sweep.table()["held-out score"].tolist() == ["0.100", cell]
    assert text.startswith("Left out of the comparison: b") and "above" not in text
    seed = scored_run(tmp_path / "c", final, seed=1)
    assert compared(sound, seed)[0].table()["held-out score"].tolist() == ["0.100 (1 of 2 runs)"]
