"""The user's own files: what goes with a run, and several rewards."""

import pytest

from lorakit.errors import InputError
from lorakit.launch import load_recipe
from lorakit.launch.prepare import prepare
from lorakit.recipe import parse_setting
from lorakit.task import code
from lorakit.task.user_reward import reward_of

SCORE = """
from pathlib import Path
import helpers
WORDS = Path(__file__).with_name("words.txt").read_text()
TABLES = Path(__file__).parent / "tables"
NEVER = [".env", "outside.txt", "runs", "../secret.txt"]

def score(completions, **_):
    return [helpers.count(WORDS) + len(list(TABLES.iterdir()))] * len(completions)
"""
PROJECT = {
    "score.py": SCORE,
    "helpers.py": "from pack import deep\ncount = deep.count",
    "pack/__init__.py": "",
    "pack/deep.py": "count = len",
    "words.txt": "abc",
    "tables/a.csv": "1",
}
LEFT_BEHIND = [".env", "tables/.token", "unused.py", "notes.txt", "runs/old/run.json", "../secret.txt"]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    for name, text in (PROJECT | dict.fromkeys(LEFT_BEHIND, "")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "outside.txt").symlink_to(tmp_path / "secret.txt")
    return folder


def test_what_a_reward_imports_or_names_is_listed_and_copied_and_an_edit_is_noticed(project, tmp_path):
    recipe, out, said = load_recipe(reward=f"{project}/score.py:score"), tmp_path / "run", []
    prepare(recipe, out, said.append)
    copies = {file.relative_to(out / "code/0").as_posix() for file in out.glob("code/**/*") if file.is_file()}
    assert copies == set(PROJECT) and all(name in said[0] for name in PROJECT)

    (out / "metrics.jsonl").write_text('{"step": 1}\n')
    (project / "words.txt").write_text("abcdef")
    with pytest.raises(InputError, match=r"words\.txt has changed"):
        prepare(recipe, out)
    assert reward_of(recipe, [0], out)(completions=[""]) == [3 + 1]


def test_an_edited_helper_is_read_again_in_the_same_process(project):
    recipe = load_recipe(reward=f"{project}/score.py:score")
    assert reward_of(recipe, [0])(completions=[""]) == [3 + 2]
    (project / "pack/deep.py").write_text("count = str.isalpha")
    assert reward_of(recipe, [0])(completions=[""]) == [1 + 2]


def test_files_past_the_limit_are_refused_by_name(project):
    with (project / "tables/huge.csv").open("wb") as file:
        file.truncate(code.MOST_BYTES)
    with pytest.raises(InputError, match=r"huge\.csv.*20 MB"):
        code.files_to_ship(load_recipe(reward=f"{project}/score.py:score"))


def test_rewards_are_weighted_and_none_leaves_out_only_its_own(tmp_path):
    (tmp_path / "a.py").write_text("def score(**_): return [1, None, None]")
    (tmp_path / "b.py").write_text("def score(**_): return [4, 2, None]")
    settings = [f"reward={tmp_path}/a.py:score,{tmp_path}/b.py:score", "reward_weights=2,-0.5"]
    reward = reward_of(load_recipe(**dict(map(parse_setting, settings))), [0])
    assert reward(completions=[""] * 3) == [0, -1, None]
    assert reward.parts == {"score_1": [1, None, None], "score_2": [4, 2, None]}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"reward": ["boxed", "a.py:b"], "reward_weights": [1]}, "needs 2 numbers"),
        ({"reward_weights": [0]}, "nothing would be learned"),
        ({"reward": []}, "get_reward"),
        ({"tools": "calculator"}, "FILE.py:NAME"),
    ],
)
def test_rewards_and_tools_that_make_no_sense_are_refused(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        load_recipe(**settings)
