import json
import re
from concurrent.futures import ThreadPoolExecutor

import papermill
import pytest

from lorasync.analysis.learning import PUBLISHED_CURVE
from lorasync.runfolder import read_run
from support import ROOT, TOY_ON_JOBS
from support.commands import wait_for
from support.notebooks import FOLDER, NOTEBOOKS, broken_claims, cells_of, execute


@pytest.mark.slow
def test_two_quickstarts_at_once(tmp_path):
    (tmp_path / "short.toml").write_text("steps = 2\nreplicas = 1")
    recipes = {1: "laptop", 2: tmp_path / "short.toml"}

    def one(seed):
        return execute("00_quickstart", tmp_path / str(seed), claims=seed == 1, SEED=seed, RECIPE=recipes[seed])

    with ThreadPoolExecutor() as threads:
        assert all(threads.map(one, recipes))
    assert [read_run(tmp_path / f"{seed}/out/run")["recipe"]["seed"] for seed in recipes] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["03_adapter_sync", "05_proxy_routing", "07_bottlenecks", "08_your_own_project", "09_evaluation"]
)
def test_it_runs(name, tmp_path):  # 08 runs 01, with its default parameters too
    assert execute(name, tmp_path / "run")


@pytest.mark.slow
def test_notebook_06_judges_a_readers_run(tmp_path):
    rows = [f"{step},{PUBLISHED_CURVE[(step - 1) // 50] - 0.01}" for step in range(1, 501)]
    (tmp_path / "mine.csv").write_text("\n".join(["train/global_step,train/reward", *rows]))
    assert execute("06_reward_curves", tmp_path / "run", RUN=tmp_path / "mine.csv")["reproduces"] == "yes"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["02_bucket_setup", "04_job_launch"])
def test_live_false_as_a_string_never_calls_the_hub(name, hub, tmp_path):
    execute(name, tmp_path / "run", LIVE="false", env=hub.env)
    assert not hub.requests


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "jobs"),
    [("02_bucket_setup", ["rehearsal", "reader", "writer"]), ("04_job_launch", ["watchdog", "replica-0", "trainer"])],
)
def test_live_cells_against_the_stand_in(name, jobs, hub, tmp_path):
    execute(name, tmp_path / "run", LIVE=True, RECIPE=TOY_ON_JOBS, env=hub.env)
    assert [job.name for job in hub.jobs] == jobs
    wait_for(lambda: not hub.running(), timeout=30)
    assert hub.token not in (tmp_path / "run/done.ipynb").read_text()


def test_all_ten_are_there():
    assert [name[:2] for name in NOTEBOOKS] == [f"{number:02}" for number in range(10)]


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
    assert {"OUT_DIR", "SEED"} <= set(papermill.inspect_notebook(path))
    for figure in re.findall(r'style\.save\(.*, out, "(\w+)"\)', "\n".join(cell.source for cell in cells)):
        assert (ROOT / "figures" / f"{name[:2]}_{figure}.png").is_file()
