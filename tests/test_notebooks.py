"""papermill runs each notebook once, with its claims on, in a folder far from the checkout."""

import ast
import json
import re
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from nbformat.v4 import new_code_cell
from papermill import inspect_notebook

from lorakit.analysis.learning import PUBLISHED_CURVE
from lorakit.runfolder import read_rows, read_run
from support import ROOT, TOY_ON_JOBS
from support.commands import wait_for
from support.notebooks import FOLDER, NOTEBOOKS, broken_claims, cells_of, execute, papermill

WITH_A_TEST_OF_THEIR_OWN = ("00", "02", "04", "06", "08")
HOLD_NO_SERVERS_OR_FILES = ("01", "06", "07")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if not name.startswith(WITH_A_TEST_OF_THEIR_OWN)])
def test_a_notebook_runs_and_its_text_holds(name, tmp_path):
    assert execute(name, tmp_path / "run", twice=not name.startswith(HOLD_NO_SERVERS_OR_FILES))


@pytest.mark.slow
def test_a_broken_claim_is_a_sentence_and_can_fail_a_batch_run(tmp_path):
    sources = ["from lorakit.course import claim", "claim(1 > 2, 'one is more')\nprint('went on')"]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=list(map(new_code_cell, sources)), metadata=kernel)
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    sentence = "The text says that one is more, but this time that is not so."

    code, output = papermill("mine.ipynb", tmp_path)
    assert code == 1 and sentence in output
    assert papermill("mine.ipynb", tmp_path, claims=False)[0] == 0
    cell = nbformat.read(tmp_path / "done.ipynb", 4).cells[-1]
    assert cell.outputs[0].text == "went on\n"
    assert broken_claims([cell]) == [sentence]


@pytest.mark.slow
def test_two_quickstarts_at_once(tmp_path):
    """The second reader has changed the recipe, so that the text no longer holds."""
    (tmp_path / "short.toml").write_text("steps = 2\nreplicas = 1")
    readers = {1: {"twice": True}, 2: {"claims": False, "RECIPE": tmp_path / "short.toml"}}

    def one(seed):
        return execute("00_quickstart", tmp_path / str(seed), SEED=seed, **readers[seed])

    with ThreadPoolExecutor() as threads:
        assert all(threads.map(one, readers))
    for seed in readers:
        (adapter,) = tmp_path.glob(f"{seed}/out/run-*/final-adapter")
        assert read_run(adapter.parent)["recipe"]["seed"] == seed

    cells = nbformat.read(tmp_path / "2/done.ipynb", 4).cells
    (cell,) = [cell for cell in cells if "two replicas share" in cell.source]
    assert cell.outputs[0].text.startswith("rollouts by replica: {0: ")
    assert broken_claims([cell]) == [
        f"The text says that {that}, but this time that is not so."
        for that in ("two replicas share the rollouts", "a version is published every few steps")
    ]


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
def score(completions, **_):
    return [float(messages[-1]["content"].count("+") == 3) for messages in completions]
"""
SECOND_RECIPE = """
dataset = "mine.jsonl"
eval_dataset = "unseen.jsonl"
reward = "reward.py:score"
steps = 16
learning_rate = 0.008
eval_every = 0
sync_every = 1
max_staleness = 8
in_flight = 16
queue_size = 8
replicas = 1
"""


@pytest.mark.slow
def test_the_workshop_trains_a_second_task_and_keeps_the_readers_work(tmp_path):
    """The new task is to write two terms in each column. The notebook's own claim is that its held-out reward rises."""
    sums = [json.dumps({"prompt": f"What is {567 + n}+678?", "answer": str(1245 + n)}) for n in range(96)]
    files = {
        "mine.jsonl": "\n".join(sums[::2]),
        "unseen.jsonl": "\n".join(sums[1::2]),
        "reward.py": SECOND_REWARD,
        "task.toml": SECOND_RECIPE,
        "mykit/mine.py": "# my own module\n",
    }
    edit = f"for name, text in {files!r}.items():\n    (project / name).write_text(text)"
    results = execute("08_your_own_project", tmp_path / "run", twice=True, then=(edit, "workshop"))

    project = tmp_path / "run/out"
    assert {name: (project / name).read_text() for name in files} == files
    runs = {adapter.parent.name: adapter.parent for adapter in project.glob("runs/*/final-adapter")}
    example, (second,) = runs.pop(results["run"]), runs.values()
    assert (example / "reward.py").read_text() == (FOLDER / "starter/reward.py").read_text()
    assert (second / "reward.py").read_text() == SECOND_REWARD
    assert all(row["prompt"][0]["content"].endswith("+678?") for row in read_rows(second / "problems.jsonl"))
    assert [row["step"] for row in read_rows(second / "eval.jsonl")] == [0, 16]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_no_cell_ends_in_a_bare_assertion(name):
    """`course.claim` does that job, and lets Run All go on."""
    sources = [cell.source for cell in cells_of(name) if cell.cell_type == "code" and not cell.source.startswith("%%")]
    assert not [source for source in sources if any(isinstance(n, ast.Assert) for n in ast.walk(ast.parse(source)))]


def test_none_is_missing():
    assert len(NOTEBOOKS) >= 12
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
