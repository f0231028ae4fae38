import json

import pandas as pd
import pytest

from lorakit.analysis import load_run
from lorakit.errors import InputError
from support import ROOT

STORED = ROOT / "data/runs/bottlenecks/capped"
# As Trackio 0.47's download button writes it: its own step counts calls, and rows of traces have no metrics.
EXPORT = """train/reward,train/kl,train/global_step,timestamp,step,run
0.25,1e-05,1,2026-01-01T10:00:00.000000+00:00,0,mine
,,,2026-01-01T10:00:01.000000+00:00,1,mine
0.5,0.002,2,2026-01-01T10:00:02.500000+00:00,2,mine
"""


def state(path, history):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"log_history": history}))


def test_a_run_folder_and_its_trainer_state_give_the_same_metrics(tmp_path):
    run = load_run(STORED)
    rows = [json.loads(line) for line in (STORED / "metrics.jsonl").read_text().splitlines()]
    state(tmp_path / "checkpoint-9/trainer_state.json", rows[:9])
    state(tmp_path / "checkpoint-25/trainer_state.json", [*rows, {"step": 25, "train_runtime": 9.0}])
    for source in (tmp_path, tmp_path / "checkpoint-25", tmp_path / "checkpoint-25/trainer_state.json"):
        pd.testing.assert_frame_equal(load_run(source).metrics, run.metrics)
    assert list(run.metrics.index) == list(range(1, 26)) and run.recipe["in_flight"] == 24 and len(run.replicas)


def test_trl_1_20s_names_become_1_14s(tmp_path):
    row = {"step": 1, "reward": 0.5, "sampling/importance_sampling_ratio/mean": 1.01, "rollout/queue_size": 7}
    state(tmp_path / "trainer_state.json", [row | {"sampling/sampling_logp_difference/mean": 0.02}])
    expected = {"reward": 0.5, "ratio": 1.01, "sample/rollout_queue_size": 7, "logp_difference": 0.02}
    assert load_run(tmp_path).metrics.loc[1].to_dict() == expected


@pytest.mark.parametrize(
    "text",
    [
        EXPORT,
        "\ufeffMy run\n\n" + EXPORT.replace("\n", "\r\n\r\n"),
        EXPORT.replace(",", "\t").replace("train/", "Train/"),
        EXPORT.replace(",", ";").replace("0.25", "0,25").replace("0.5;", "0,5;").replace("0.002", "0,002"),
        EXPORT.replace("0.5,", "0.9,") + EXPORT.splitlines()[-1],  # step 2 was trained again after a resume
    ],
)
def test_a_trackio_export_however_it_was_saved(tmp_path, text):
    (tmp_path / "a.CSV").write_text(text)
    metrics = load_run(tmp_path / "a.CSV").metrics
    assert metrics[["reward", "kl"]].to_dict("index") == {
        1: {"reward": 0.25, "kl": 1e-5},
        2: {"reward": 0.5, "kl": 0.002},
    }
    assert metrics.time.diff()[2] == 2.5


def test_runs_in_one_export_are_never_mixed(tmp_path):
    (tmp_path / "a.csv").write_text(EXPORT + "0.75,0,1,2026-01-02T10:00:00+00:00,0,other\n")
    with pytest.raises(InputError, match="mine, other"):
        load_run(tmp_path / "a.csv")
    assert load_run(tmp_path / "a.csv", "other").series("reward").tolist() == [0.75]


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("a.json", "{", "not a training log"),
        ("a.json", "[1]", "not a training log"),
        ("a.json", '{"log_history": []}', "no steps"),
        ("a.csv", "step,height\n1,2\n", "no steps with TRL's metrics"),
        ("a.csv", "step,reward\n1,0.5\n2,0,5\n", "not a training log"),
        ("a.csv", "step,reward\n1,0,5\n2,0,7\n", "not a training log"),
        ("a.csv", "step,reward\n1,0.5\n2,high\n", "reward.*'high'"),
        ("a.csv", "a,b\n1,2\n", "no header"),
        ("a.png", "", "not a run folder"),
    ],
)
def test_anything_else_is_refused(tmp_path, name, text, complaint):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=complaint):
        load_run(tmp_path / name)
