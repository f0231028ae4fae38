"""papermill runs each notebook once, with its claims on, in a folder far from the checkout."""

import ast
import json
import os
import re
import runpy
import shutil
import subprocess
from statistics import mean

import nbformat
import pytest
from papermill import inspect_notebook

from lorakit.analysis.learning import PUBLISHED_CURVE
from lorakit.runfolder import read_rows, read_run
from support import ROOT, TOY_ON_JOBS
from support.commands import wait_for
from support.notebooks import FOLDER, NOTEBOOKS, broken_claims, cells_of, execute, papermill, write_notebook

WITH_A_TEST_OF_THEIR_OWN = ("00", "02", "03", "04", "06", "08", "12")
HOLD_NO_SERVERS_OR_FILES = ("01", "06", "07")
# Where no claim needs the whole run.
SHORTER = {"10_fresh_rollouts": {"STEPS": 12}, "13_ship_a_model": {"WARM_STEPS": 12}}
LAST_RELEASE = "1c6caf0"
long = pytest.mark.skipif(not os.environ.get("LORASYNC_LONG_TESTS"), reason="set LORASYNC_LONG_TESTS=1")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if not name.startswith(WITH_A_TEST_OF_THEIR_OWN)])
def test_a_notebook_runs_and_its_text_holds(name, tmp_path):
    twice = not name.startswith(HOLD_NO_SERVERS_OR_FILES)
    assert execute(name, tmp_path / "run", twice=twice, **SHORTER.get(name, {}))


@pytest.mark.slow
def test_a_broken_claim_is_a_sentence_and_can_fail_a_batch_run(tmp_path):
    write_notebook(tmp_path / "mine.ipynb", "from lorakit.course import *", "claim(1 > 2, 'one is more'); print('on')")
    sentence = "The text says that one is more, but this time that is not so."

    code, output = papermill("mine.ipynb", tmp_path)
    assert code == 1 and sentence in output
    assert papermill("mine.ipynb", tmp_path, claims=False)[0] == 0
    cell = nbformat.read(tmp_path / "done.ipynb", 4).cells[-1]
    assert cell.outputs[0].text == "on\n"
    assert broken_claims([cell]) == [sentence]


@pytest.mark.slow
def test_the_quickstart_learns_with_the_settings_that_it_is_given(tmp_path):
    assert execute("00_quickstart", tmp_path / "run", twice=True, SEED=1, SET={"checkpoint_every": 30})
    (adapter,) = tmp_path.glob("run/out/run-*/final-adapter")
    assert read_run(adapter.parent)["recipe"]["seed"] == 1
    assert (adapter.parent / "checkpoint-30").is_dir()


@pytest.mark.slow
def test_notebook_03_still_syncs_after_its_imports_have_run_again(tmp_path):
    assert execute("03_adapter_sync", tmp_path / "run", twice=True, then=("", "again"))["held"] == 6


@pytest.mark.slow
def test_a_real_model_takes_two_steps_with_the_settings_that_it_is_given(tmp_path):
    results = execute("12_real_model", tmp_path / "run", twice=True, SET={"rank": 2})
    (config,) = tmp_path.glob("run/out/run-*/final-adapter/adapter_config.json")
    assert json.loads(config.read_text())["r"] == 2
    assert results["steps"] == 2 and all(reply.strip() for reply in results["replies"].values())


@pytest.mark.slow
def test_notebook_06_judges_a_readers_run(tmp_path):
    rows = [f"{step},{PUBLISHED_CURVE[(step - 1) // 50] - 0.01}" for step in range(1, 501)]
    (tmp_path / "mine.csv").write_text("\n".join(["train/global_step,train/reward", *rows]))
    mine = {"RUN": tmp_path / "mine.csv", "PUBLISHED_TASK": True}
    assert execute("06_reward_curves", tmp_path / "run", **mine)["reproduces"] == "yes"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "jobs"),
    [("02_bucket_setup", ["rehearsal", "reader", "writer"]), ("04_job_launch", ["watchdog", "replica-0", "trainer"])],
)
def test_the_hub_is_called_only_once_live_is_true(name, jobs, hub, tmp_path):
    """papermill's `-p LIVE false` is the string. The request for /edited marks when the reader changes it."""
    edit = f"""
import httpx2
httpx2.get("{hub.url}/edited", trust_env=False)
LIVE, RECIPE = True, "{TOY_ON_JOBS}"
"""
    execute(name, tmp_path / "run", twice=True, then=(edit, "live"), LIVE="false", env=hub.env)
    assert hub.requests[0] == ("GET", "/edited")
    assert [job.name for job in hub.jobs] == jobs
    wait_for(lambda: not hub.running(), timeout=30)
    assert hub.token not in (tmp_path / "run/done.ipynb").read_text()


SECOND_REWARD = """
def two_terms(completions, **_):
    return [float(messages[-1]["content"].count("+") == 3) for messages in completions]
"""
SECOND_RECIPE = """
preset = "fresh"
dataset = "mine.jsonl"
reward = "reward.py:two_terms"
steps = 12
learning_rate = 0.008
"""


@pytest.mark.slow
def test_the_workshop_trains_a_second_task_and_keeps_the_readers_work(tmp_path):
    """The new task, to write two terms in each column, has a reward of another name and no held-out set."""
    opened = shutil.copytree(FOLDER / "starter", tmp_path / "checkout/notebooks/starter")
    (opened / ".ipynb_checkpoints").mkdir(exist_ok=True)  # JupyterLab makes this when a file is opened
    sums = [json.dumps({"prompt": f"What is {567 + n}+678?", "answer": str(1245 + n)}) for n in range(48)]
    files = {
        "mine.jsonl": "\n".join(sums),
        "reward.py": SECOND_REWARD,
        "task.toml": SECOND_RECIPE,
        "mysync/mine.py": "# my own module\n",
    }
    edit = f"""
for file, text in {files!r}.items():
    (project / file).write_text(text)
with open(run_dir / "metrics.jsonl", "a") as metrics:  # as an interrupted attempt to go on leaves it
    print(json.dumps(dict(step=31, reward=0.0)), file=metrics)
name, ROOT = "two-terms", Path({str(tmp_path / "checkout")!r})
"""
    results = execute("08_your_own_project", tmp_path / "run", twice=True, then=(edit, "workshop"))

    project = tmp_path / "run/out"
    assert {name: (project / name).read_text() for name in files} == files
    assert not (project / ".ipynb_checkpoints").exists()
    assert {name: row["steps"] for name, row in results.items()} == {"plain-words": 30, "two-terms": 12}
    example, second = project / "runs/plain-words", project / "runs/two-terms"
    assert (example / "reward.py").read_text() == (FOLDER / "starter/reward.py").read_text()
    assert (second / "reward.py").read_text() == SECOND_REWARD
    assert all(row["prompt"][0]["content"].endswith("+678?") for row in read_rows(second / "problems.jsonl"))
    rewards = [row["reward"] for row in read_rows(second / "metrics.jsonl")]
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.2


def errors_in(path):
    """The lines that each failed cell shows."""
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
    return [output.traceback for output in outputs if output.output_type == "error"]


@pytest.mark.slow
def test_your_run_works_in_a_new_kernel_and_a_wrong_path_is_one_sentence(tmp_path):
    sources = [cell.source for cell in cells_of("06_reward_curves")]
    parameters, your_run = (next(source for source in sources if words in source) for words in ("RUN = ", "(RUN)"))
    write_notebook(tmp_path / "mine.ipynb", parameters, your_run, "RUN = '/no/such/run'", your_run)
    assert papermill("mine.ipynb", tmp_path)[0] == 1
    assert errors_in(tmp_path / "done.ipynb") == [["There is no file or folder /no/such/run."]]


@long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("00_quickstart", "SET = {}", "SET = 'rank=4'", "SET must be a mapping"),
        ("01_rank1_lora", "LEARNING_RATE = 0.003", "LEARNING_RATE = -1", "greater than 0"),
        ("02_bucket_setup", 'RECIPE = "smoke"', 'RECIPE = "laptop"', "one for Jobs"),
        ("09_evaluation", "SEED = 0", "SEED = 'one'", "valid integer"),
        ("11_tool_use", "314*159", "314 * 159", "made no call"),
    ],
)
def test_an_input_error_is_one_sentence(name, old, new, words, tmp_path):
    parameters, *rest = (cell.source.replace(old, new) for cell in cells_of(name) if cell.cell_type == "code")
    write_notebook(tmp_path / "mine.ipynb", parameters, "OUT_DIR = 'out'", *rest)
    assert papermill("mine.ipynb", tmp_path)[0] == 1
    ((sentence,),) = errors_in(tmp_path / "done.ipynb")
    assert words in sentence and "\n" not in sentence


@long
@pytest.mark.slow
@pytest.mark.parametrize("number", range(13))
def test_a_notebook_of_the_last_release_runs_unchanged(number, tmp_path):
    """With today's packages, which find starter/, by_hand/ and data/ in today's checkout."""
    (name,) = (name for name in NOTEBOOKS if int(name[:2]) == number)
    released = subprocess.check_output(["git", "show", f"{LAST_RELEASE}:notebooks/{name}.ipynb"], cwd=ROOT)
    notebook = nbformat.reads(released.decode(), 4)
    place = next(n for n, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", []))
    notebook.cells.insert(place + 1, nbformat.v4.new_code_cell("OUT_DIR = 'out'"))  # as papermill's -p does
    nbformat.write(notebook, tmp_path / "released.ipynb")
    code, output = papermill("released.ipynb", tmp_path, claims=False)
    assert code == 0, output
    assert broken_claims(nbformat.read(tmp_path / "done.ipynb", 4).cells) == []


@pytest.mark.slow
def test_make_run_pays_for_nothing_and_keeps_an_edit_that_is_saved_meanwhile(tmp_path):
    refresh, path = runpy.run_path(FOLDER / "run_all.py")["refresh"], tmp_path / "99_mine.ipynb"

    def write(source):
        parameters = nbformat.v4.new_code_cell("OUT_DIR = ''\nLIVE = True", metadata={"tags": ["parameters"]})
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
        cells = [parameters, nbformat.v4.new_code_cell(source)]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)

    write("print(LIVE)")
    assert refresh(path) == [] and nbformat.read(path, 4).cells[-1].outputs[0].text == "False\n"
    write(f"import pathlib; pathlib.Path({str(path)!r}).write_text('my edit')")
    assert "edited while it ran" in refresh(path)[0] and path.read_text() == "my edit"


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_cell_that_prints_steps_trains_that_many(name):
    """A recipe from an earlier cell would still hold the old parameters."""
    sources = [cell.source for cell in cells_of(name) if "launch.run(" in cell.source and "STEPS" in cell.source]
    assert all("steps=STEPS" in source and "seed=SEED" in source for source in sources)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_no_cell_ends_in_a_bare_assertion(name):
    """`course.claim` does that job, and lets Run All go on."""
    sources = [cell.source for cell in cells_of(name) if cell.cell_type == "code" and not cell.source.startswith("%%")]
    assert not [source for source in sources if any(isinstance(n, ast.Assert) for n in ast.walk(ast.parse(source)))]


def test_none_is_missing():
    assert len(NOTEBOOKS) >= 14
    assert [int(name[:2]) for name in NOTEBOOKS] == list(range(len(NOTEBOOKS)))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_committed_outputs_are_there_and_clean(name):
    path = FOLDER / f"{name}.ipynb"
    cells = [cell for cell in cells_of(name) if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert all(cell.execution_count for cell in cells)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert broken_claims(cells) == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = json.dumps(
        [{**o, "data": {k: v for k, v in o.get("data", {}).items() if k != "image/png"}} for o in outputs]
    )
    assert not re.search(r"/(tmp|home|root|Users|work|var)/|widget", text)
    assert {"OUT_DIR", "SEED"} <= set(inspect_notebook(path))
    for figure in re.findall(r'style\.save\(.*, \w+, "(\w+)"\)', "\n".join(cell.source for cell in cells)):
        assert (ROOT / "figures" / f"{name[:2]}_{figure}.png").is_file()
