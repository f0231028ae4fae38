"""A run of each earlier release opens whole: it is reported on, scored, repeated and trained further."""

import gc
import io
import shutil
import signal
import sys

import pytest

from lorakit.analysis import write_report
from lorakit.errors import InputError
from lorakit.launch import commands, evaluate_run, load_recipe, resume, run
from lorakit.recipe import Recipe, changed
from lorakit.runfolder import RunFolder, read_rows, read_run, seal, write_json
from support import ROOT

STORED = ROOT / "tests/stored"
RELEASES = ["format-1-whole", "release-0.2", "release-0.3"]
WEIGHTS = "final-adapter/adapter_model.safetensors"


@pytest.fixture(params=RELEASES)
def out(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "run")


def as_it_was_given(out, **changes):
    """The user's own recipe, whose files are gone."""
    return changed(Recipe(**read_run(out)["recipe"]), changes)


def test_it_is_finished_and_has_a_report(out):
    said, steps = [], read_run(out)["recipe"]["steps"]
    run(as_it_was_given(out), out, say=said.append)
    assert said == [resume.ALREADY_FINISHED] and f"{steps} steps" in write_report(out).text
    assert RunFolder(out).recipe.expected_step_s == 0  # the default of its day, which was never the user's own pace


def test_a_report_is_printed_on_a_terminal_that_takes_only_ascii(tmp_path, monkeypatch):
    out = shutil.copytree(STORED / "release-0.3", tmp_path / "läuft")
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the command takes these over for good
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    assert commands.main(["report", str(out)]) == 0
    assert b"l\\xe4uft: 2 steps" in terminal.buffer.getvalue()


def test_the_users_reward_is_the_same_with_its_old_import_or_its_new_one_and_not_after_an_edit(tmp_path):
    out = shutil.copytree(STORED / "format-1-whole", tmp_path / "run")
    old, mine = (out / "reward.py").read_text(), tmp_path / "score.py"
    folder = RunFolder(out)
    assert folder.recipe and "lorasync" not in (out / "reward.py").read_text()
    for source in (old, old.replace("lorasync.train", "lorakit.task")):
        mine.write_text(source)
        resume.check_same_run(as_it_was_given(out, reward=f"{mine}:score"), folder)
    mine.write_text(old + "# edited")
    with pytest.raises(InputError, match=r"score\.py has changed"):
        resume.check_same_run(as_it_was_given(out, reward=f"{mine}:score"), folder)


def test_an_edit_to_an_older_runs_copy_is_noticed_and_the_users_notes_are_no_part_of_it(tmp_path):
    folder = RunFolder(shutil.copytree(STORED / "release-0.3", tmp_path / "run"))
    (folder.path / "code/0/notes.txt").write_text("mine")
    assert {name for name in folder.copies if "code/" in name} == {
        f"code/0/{name}" for name in ("score.py", "judge.py", "worth.txt")
    }
    (folder.path / "code/0/judge.py").write_text("is_right = max")
    with pytest.raises(InputError, match=r"judge\.py is no longer what the run began with"):
        load_recipe(folder.path)


def test_an_older_run_takes_no_other_model_folder_unless_its_own_has_moved_there(tmp_path):
    for name in ("a/model", "b/model", "b/other"):
        (tmp_path / name).mkdir(parents=True)
    stored = load_recipe(model=tmp_path / "a/model")
    write_json(tmp_path / "run/run.json", {"format": 1, "recipe": stored.model_dump()})

    def check(name):
        resume.check_same_run(changed(stored, {"model": tmp_path / name}), RunFolder(tmp_path / "run"))

    with pytest.raises(InputError, match="model: was"):
        check("b/model")
    (tmp_path / "a/model").rmdir()
    check("b/model")
    with pytest.raises(InputError, match="model: was"):
        check("b/other")


def test_a_real_model_keeps_the_defaults_that_it_began_with(tmp_path):
    model = load_recipe("smol").model
    then = {"learning_rate": 2e-4, "group_size": 4, "micro_batch": 1, "in_flight": 8, "queue_size": 8}
    stored = then | {"model": model, "max_tokens": 128, "context": 512}
    write_json(tmp_path / "run.json", {"format": 1, "recipe": stored})
    seal(tmp_path / "checkpoint-50")
    recipe = resume.decide(load_recipe(model=model, max_tokens=128, steps=100), RunFolder(tmp_path)).recipe
    assert (recipe.steps, recipe.learning_rate, recipe.accumulation, recipe.sync) == (100, 2e-4, 8, "overlap")
    with pytest.raises(InputError, match=r"learning_rate: was 0\.0002, now 0\.5"):
        resume.decide(load_recipe(model=model, max_tokens=128, learning_rate=0.5), RunFolder(tmp_path))


@pytest.mark.slow
def test_it_is_scored_and_goes_on(out, shared_replica):
    scored = evaluate_run(out, "toy", adapters=["final-adapter"], eval_temperature=0, say=str)
    assert scored[0]["problems"] == 256 and 0.3 < scored[0]["reward"] < 0.7

    before, weights = read_rows(out / "metrics.jsonl"), (out / WEIGHTS).read_bytes()
    run(as_it_was_given(out, steps=len(before) + 1, transport="direct", **shared_replica), out)
    *old, new = read_rows(out / "metrics.jsonl")
    assert old == before and new["step"] == len(before) + 1
    assert (out / f"ended-at-{len(before)}" / WEIGHTS).read_bytes() == weights != (out / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_a_lost_final_adapter_is_made_again_with_no_extra_step(tmp_path, shared_replica):
    out = shutil.copytree(STORED / "format-1-whole", tmp_path / "run")
    before, weights = read_rows(out / "metrics.jsonl"), (out / WEIGHTS).read_bytes()
    shutil.rmtree(out / "final-adapter")
    run(as_it_was_given(out, transport="direct", **shared_replica), out)
    assert read_rows(out / "metrics.jsonl") == before and (out / WEIGHTS).read_bytes() == weights
