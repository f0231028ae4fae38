"""A run stands alone: it knows its inputs by content, and can be moved, resumed and repeated without them."""

import json
import shutil

import pytest

from lorakit import toys
from lorakit.errors import InputError, RunError
from lorakit.launch import describe, home, load_recipe, plan, run
from lorakit.launch.prepare import prepare
from lorakit.runfolder import RunFolder, read_rows
from lorakit.runfolder.files import files_in
from lorakit.vllm_flags import replica_flags
from support import TOY_ON_JOBS, pretend

PROJECT = {
    "task.toml": 'model = "model"\ndataset = "sums.csv"\neval_dataset = "held_out.csv"\nreward = "score.py:score"\n'
    'system_prompt = "Add."\nsteps = 4\ncheckpoint_every = 2\ncontext = 256\nmax_tokens = 48\n',
    "sums.csv": "Question,Answer\n" + "".join(f"What is {n}+1?,{n + 1}\n" for n in range(9)),
    "held_out.csv": "Question,Answer\nWhat is 20+2?,22\n",
    "score.py": "from judge import right\n\ndef score(completion_texts, answer):\n"
    "    return list(map(right, completion_texts, answer))\n",
    "judge.py": "def right(text, answer):\n    return float(answer in text)\n",
    "model/customers.csv": "private",
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(toys.MODEL, folder / "model")
    for name, text in PROJECT.items():
        (folder / name).write_text(text)
    prepare(load_recipe(folder / "task.toml"), folder / "run")
    return folder


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    return pretend.install(monkeypatch, tmp_path)


@pytest.fixture
def project(prepared, tmp_path, bucket):
    """The project under another name, with a finished run in it."""
    folder = shutil.copytree(prepared, tmp_path / "renamed")
    run(load_recipe(folder / "task.toml"), folder / "run", say=str)
    return folder


def contents(folder):
    return {name: file.read_bytes() for name, file in files_in(folder).items()}


def test_a_project_that_has_moved_goes_on_with_the_same_id(prepared, project):
    run(load_recipe(project / "task.toml", steps=6), project / "run", say=str)
    moved = RunFolder(project / "run")
    assert moved.final_step == 6 and moved.id == RunFolder(prepared / "run").id


@pytest.mark.parametrize("name", ["sums.csv", "held_out.csv", "score.py", "judge.py", "model/model.safetensors"])
def test_an_edited_input_is_refused_by_name_and_the_run_goes_on_from_its_own_copy(project, name):
    with (project / name).open("ab") as file:
        file.write(b"\n")
    with pytest.raises(InputError, match=f"{name} has changed.*give its folder as the recipe"):
        run(load_recipe(project / "task.toml"), project / "run")
    run(load_recipe(project / "run", steps=6), project / "run", say=str)
    assert RunFolder(project / "run").final_step == 6


@pytest.mark.parametrize("name", ["problems.jsonl", "code/0/judge.py", "model/config.json"])
def test_an_edit_to_the_runs_own_copy_is_refused(project, name):
    (project / "run" / name).write_text("\n")
    for source in ("task.toml", "run"):
        with pytest.raises(InputError, match=f"{name} is no longer what the run began with"):
            run(load_recipe(project / source, steps=6), project / "run")


def test_a_run_is_repeated_from_its_folder_alone(project, tmp_path):
    old = RunFolder((project / "run").rename(tmp_path / "from-a-colleague"))
    shutil.rmtree(project)
    before = contents(old.path)
    new = RunFolder(run(load_recipe(old.path), tmp_path / "new", say=str))
    assert new.id != old.id and new.is_finished and contents(old.path) == before
    assert all(new.about[key] == old.about[key] for key in ("recipe", "inputs", "problem_sets", "code"))
    assert "model/customers.csv" not in before

    said = []
    run(load_recipe(old.path), new.path, say=said.append)
    assert "already finished" in said[0]


def test_a_repeat_with_changes_has_the_problems_that_the_original_files_would_give(project, tmp_path):
    changes = {"seed": 5, "system_prompt": "Sum up.", "prompt_suffix": " Use a box.", "reward": "boxed"}
    from_the_run = prepare(load_recipe(project / "run", **changes), tmp_path / "a", str)
    from_the_files = prepare(load_recipe(project / "task.toml", **changes), tmp_path / "b", str)
    assert from_the_run.about["problem_sets"] == from_the_files.about["problem_sets"]
    assert from_the_run.about["inputs"] == from_the_files.about["inputs"]


def test_an_edited_card_leaves_a_run_finished_and_stays_with_its_adapter(project):
    out, recipe = project / "run", load_recipe(project / "task.toml")
    (out / "final-adapter/README.md").write_text("My own words.")
    (out / "final-adapter/adapter_config.json").write_text('{"base_model_name_or_path": "me/my-model"}')
    (out / "final-adapter/LICENSE").write_text("MIT")
    mine, said = contents(out / "final-adapter"), []
    run(recipe, out, say=said.append)
    assert "already finished" in said[0]
    run(load_recipe(project / "task.toml", steps=10, keep_checkpoints=2), out, say=str)
    assert contents(out / "ended-at-4/final-adapter") == mine and not (out / "checkpoint-4").exists()


def test_a_finished_run_is_never_trained_again_over_its_records(project):
    for part in ("final-adapter", "checkpoint-2", "checkpoint-4"):
        shutil.rmtree(project / "run" / part)
    with pytest.raises(InputError, match=r"has lost checkpoint-4.*a new --out"):
        run(load_recipe(project / "task.toml"), project / "run")


def test_a_run_that_never_trained_gives_way_but_keeps_what_the_user_put_there(prepared, tmp_path):
    out = shutil.copytree(prepared / "run", tmp_path / "run")
    (out / "code/0/judge.py").write_text("edited")
    (out / "reward.py").write_text("mine")
    (tmp_path / "new.py").write_text("def score(completions): return [len(str(one)) for one in completions]")
    prepare(load_recipe(reward=f"{tmp_path}/new.py:score"), out, str)
    assert {b"edited", b"mine"} <= set(contents(out).values()) and not (out / "model").exists()


def test_a_hub_model_is_held_to_the_commit_that_the_run_began_with(tmp_path):
    folder = prepare(load_recipe(), tmp_path, str)
    folder.update(recipe=folder.about["recipe"] | {"model": "some/model"}, model_revision="abc123")
    flags = replica_flags(load_recipe(tmp_path, seed=1), 0)
    assert flags[flags.index("--revision") + 1] == "abc123"
    assert load_recipe(tmp_path, model="other/model").model_revision is None


def test_plan_lists_what_leaves_the_machine(prepared):
    recipe = load_recipe(prepared / "task.toml", backend="jobs", engine="vllm", ranks=2, max_cost_usd=50)
    listed = describe(plan(recipe)).partition("What leaves this machine")[2].partition("\n\n")[0]
    assert all(name in listed for name in ("sums.csv", "held_out.csv", "score.py", "judge.py", "model.safetensors"))
    assert "customers.csv" not in listed


def on_jobs(out, **settings):
    return RunFolder(run(load_recipe(TOY_ON_JOBS, **settings), out, yes=True, say=str))


def test_on_jobs_a_run_goes_on_from_what_is_here_and_none_of_the_users_files_is_uploaded(bucket, tmp_path):
    folder = on_jobs(tmp_path / "run")
    first_metrics = read_rows(folder.path / "metrics.jsonl")
    for name in ("notes.txt", "best-adapter/README.md", "checkpoint-6/notes.txt"):
        (folder.path / name).write_text("private")
    bucket.clean()
    on_jobs(folder.path, steps=9)
    assert read_rows(folder.path / "metrics.jsonl")[:6] == first_metrics and folder.final_step == 9
    assert b"private" not in contents(bucket.root).values()


def test_on_jobs_namesakes_are_two_runs_and_neither_is_downloaded_over_the_other(bucket, tmp_path):
    first, second = (on_jobs(tmp_path / name / "seed0") for name in ("a", "b"))
    assert home.runs_named(bucket, "seed0") == {first.id, second.id} and first.id != second.id
    before = contents(first.path)
    with pytest.raises(InputError, match="holds another run"):
        home.fetch(bucket, second.id, first)
    assert contents(first.path) == before


def test_on_jobs_a_run_from_before_ids_is_found_under_its_folders_name(bucket, tmp_path):
    folder = on_jobs(tmp_path / "old")
    remote = (bucket.root / "runs" / folder.id).rename(bucket.root / "runs/old")
    shutil.rmtree(folder.path / "checkpoint-6")  # those were not downloaded
    for file in (remote / "run.json", folder.path / "run.json"):
        about = json.loads(file.read_text())
        file.write_text(json.dumps({key: about[key] for key in ("format", "recipe", "problems", "attempts")}))
    assert on_jobs(folder.path, steps=9).id == "old" and (remote / "checkpoint-9").exists()


def test_on_jobs_a_declined_offer_to_go_on_leaves_the_run_finished(bucket, tmp_path):
    folder = on_jobs(tmp_path / "run")
    with pytest.raises(InputError, match="Nothing was started"):
        run(load_recipe(TOY_ON_JOBS, steps=9), folder.path, say=str)
    assert folder.is_finished


def test_on_jobs_an_attempt_that_was_given_up_is_not_downloaded(tmp_path, monkeypatch):
    def killed_at_step_8(step):
        if step == 8:
            raise pretend.Killed
        return True

    bucket = pretend.install(monkeypatch, tmp_path, lambda run: pretend.train(run, killed_at_step_8))
    folder = on_jobs(tmp_path / "run")
    results = {name: content for name, content in contents(folder.path).items() if "adapter/" in name}
    with pytest.raises(RunError, match="No Job is left running"):
        on_jobs(folder.path, steps=20)
    on_jobs(folder.path)

    elsewhere = RunFolder(tmp_path / "elsewhere")
    home.fetch(bucket, folder.id, elsewhere)
    assert elsewhere.is_finished and len(read_rows(elsewhere.path / "metrics.jsonl")) == 6
    assert {name: content for name, content in contents(elsewhere.path).items() if "adapter/" in name} == results


def test_a_repeat_reads_the_files_again_where_its_copies_cannot_give_the_right_prompts(project):
    def copies(**changes):
        return load_recipe(project / "run", **changes).copies.files.keys() & {"dataset", "eval_dataset"}

    assert copies(reward="boxed") == {"dataset", "eval_dataset"} and not copies(reward="brief")
    assert copies(split="other") == {"eval_dataset"} and not copies(answer_column="other")


def test_on_jobs_a_run_that_was_launched_never_gives_way_to_a_local_one(bucket, tmp_path):
    run(load_recipe(TOY_ON_JOBS), tmp_path / "run", yes=True, detach=True, say=str)
    with pytest.raises(InputError, match="backend: was 'jobs'"):
        run(load_recipe(), tmp_path / "run")


def test_on_jobs_a_cap_need_only_reach_the_next_checkpoint(bucket, tmp_path):
    folder = on_jobs(tmp_path / "run", steps=50, checkpoint_every=50)
    assert on_jobs(folder.path, steps=55, checkpoint_every=50, expected_step_s=60, max_cost_usd=1).final_step == 55


@pytest.mark.parametrize("first_steps", [6, 12], ids=["going on", "first attempt"])
def test_on_jobs_the_best_adapter_is_never_of_a_forgotten_step(tmp_path, monkeypatch, first_steps):
    def killed_once_at_step_8(step):
        if step == 8 and not killed:
            killed.append(step)
            raise pretend.Killed
        return not killed

    killed = []
    bucket = pretend.install(monkeypatch, tmp_path, lambda run: pretend.train(run, killed_once_at_step_8))
    with pytest.raises(RunError):
        for steps in (first_steps, 12):
            on_jobs(tmp_path / "run", steps=steps)
    bucket.clean()
    best = on_jobs(tmp_path / "run", steps=12).path / "best-adapter" / pretend.WEIGHTS
    assert best.read_text().startswith("step 6,") if first_steps == 6 else not best.exists()
