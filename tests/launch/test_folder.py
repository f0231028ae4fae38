"""A run folder stays true to what the user meant: after edits, beside other commands and on a full disk."""

import errno
import threading

import pytest

from lorakit.errors import InputError
from lorakit.launch import load_recipe, lock, run, status, stop
from lorakit.launch import prepare as preparing
from lorakit.launch.prepare import prepare
from lorakit.runfolder import read_rows, read_run

REWARD = "def score(answer, **_):\n    return [%d] * len(answer)\n"
ROW = '{"prompt": "Box %d", "answer": "1"}\n'


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "score.py").write_text(REWARD % 0)
    (tmp_path / "set.jsonl").write_text(ROW % 0)
    return load_recipe(dataset=tmp_path / "set.jsonl", reward=f"{tmp_path}/score.py:score")


def train_a_step(out):
    (out / "metrics.jsonl").write_text('{"step": 1}\n')


def test_edited_files_are_taken_until_a_step_is_trained_and_then_refused_by_name(tmp_path, recipe):
    out = tmp_path / "run"
    prepare(recipe, out)
    for name, text in (("score.py", REWARD), ("set.jsonl", ROW)):
        (tmp_path / name).write_text(text % 1)
    prepare(recipe, out)
    assert (out / "reward.py").read_text() == REWARD % 1 and "Box 1" in (out / "problems.jsonl").read_text()

    train_a_step(out)
    for name, text in (("score.py", REWARD), ("set.jsonl", ROW)):
        (tmp_path / name).write_text(text % 2)
        with pytest.raises(InputError, match=f"{name} has changed"):
            prepare(recipe, out)
        (tmp_path / name).write_text(text % 1)
    (tmp_path / "set.jsonl").unlink()  # the folder has its copy
    assert prepare(recipe, out).about["problems"]["kept"] == 1


def test_an_untrained_run_gives_way_and_a_trained_one_changes_only_where_it_is_served(tmp_path):
    prepare(load_recipe(eval_dataset="toy"), tmp_path)
    assert prepare(load_recipe(rank=2), tmp_path).recipe.rank == 2
    assert not (tmp_path / "eval_problems.jsonl").exists()
    train_a_step(tmp_path)
    with pytest.raises(InputError, match="rank: was 2, now 1"):
        prepare(load_recipe(), tmp_path)
    prepare(load_recipe(rank=2, replicas=3, replica_flavor="l4x1"), tmp_path)
    assert read_run(tmp_path)["recipe"]["replica_flavor"] == "l4x1"


def test_of_two_commands_in_one_new_folder_the_refused_one_writes_nothing(tmp_path, monkeypatch):
    out, own_files = tmp_path / "run", preparing.own_files

    def interrupted_by_another(*args):
        with pytest.raises(InputError, match="Another run is using"):
            run(load_recipe(seed=2), out)
        return own_files(*args)

    monkeypatch.setattr(preparing, "own_files", interrupted_by_another)
    prepare(load_recipe(seed=1), out)
    assert read_run(out)["recipe"]["seed"] == 1


def test_a_disk_that_fills_while_preparing_is_named_and_the_same_command_recovers(tmp_path, monkeypatch):
    def half_saved(problems, path):
        path.write_text('{"prom')
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left on device: .*run"):
        patch.setattr(preparing, "save_problems", half_saved)
        prepare(load_recipe(), tmp_path / "run")
    prepare(load_recipe(), tmp_path / "run")
    assert len(read_rows(tmp_path / "run/problems.jsonl")) == 553


def test_stop_asks_the_launcher_or_says_where_it_is(tmp_path):
    prepare(load_recipe(), tmp_path)
    assert stop(tmp_path) == 0
    asked = threading.Event()
    with lock.only_user_of(tmp_path), lock.on_stop_request(tmp_path, asked.set):
        assert stop(tmp_path) == 1 and asked.wait(30)
        (tmp_path / lock.LOCK).write_text("node7 4321\n")
        assert [status(tmp_path)[0][key] for key in ("job", "stage")] == ["node7", "RUNNING"]
        with pytest.raises(InputError, match="running on node7, as process 4321"):
            stop(tmp_path)


def test_a_disk_that_cannot_lock_is_named(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(lock.fcntl, "flock", no_locks)
    with pytest.raises(InputError, match=r"cannot lock files.*another disk"):
        prepare(load_recipe(), tmp_path / "run")
    assert not (tmp_path / "run").exists()
