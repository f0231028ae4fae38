"""Several runs in one table, and folders that hold runs."""

import json
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from lorakit.analysis import load_run, write_report
from lorakit.analysis.report import summary
from lorakit.analysis.sweep import Sweep
from lorakit.errors import InputError
from lorakit.runfolder import append_rows, read_rows, write_json
from lorasync.cli import main
from support import ROOT
from support.made_up_run import made_up_run


def ending_at(out, score=0.5, steps=10, **settings):
    """Its training reward ends at `score`, its held-out score at half that, and a step takes `score` * 10 seconds."""
    made_up_run(out, steps=steps, **settings)
    rows = [{"step": step, "reward": score, "perf/step_s": 10 * score} for step in range(1, steps + 1)]
    append_rows(out / "metrics.jsonl", rows)
    append_rows(out / "eval.jsonl", [{"step": steps, "reward": score / 2}])
    return out


def table_of(*folders):
    return [row.cells for row in Sweep([load_run(folder) for folder in folders]).rows]


def rendered(folder):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((folder / "report.md").read_text())


def test_a_folder_of_runs_is_one_table_with_seeds_grouped(tmp_path, capsys):
    for rate, seed, score in [(0.001, 0, 0.2), (0.001, 1, 0.4), (0.001, 2, 0.6), (0.01, 0, 0.8)]:
        ending_at(tmp_path / f"{rate}-{seed}/run-1", score, learning_rate=rate, seed=seed)
    write_json(tmp_path / "0.01-1/run-1/run.json", {})  # it has only begun
    made_up_run(tmp_path / ".hidden", steps=1)
    (tmp_path / "0.01-0.ipynb").write_text("{}")
    expected = [
        ["learning_rate", "seeds", "steps done", "training reward", "held-out score", "seconds"],
        ["0.001", "3", "10", "0.400 ± 0.200", "0.200 ± 0.100", "40 ± 20"],
        ["0.01", "1", "10", "0.800", "0.400", "80"],
    ]
    for _ in range(2):  # the second time, the folder also holds the report
        assert main(["report", str(tmp_path)]) == 0
        *runs, table, caption, left_out, _, _ = capsys.readouterr().out.split("\n\n")
        assert "±" in caption
        assert [line.split() for line in table.strip().splitlines()] == [" ".join(row).split() for row in expected]
        assert runs[0] == "0.001-0/run-1: 10 steps" and left_out.startswith("Left out: 0.01-1/run-1 ")
    rows = re.findall("<tr>(.*?)</tr>", rendered(tmp_path / "report"), re.DOTALL)
    assert [re.findall("<t[hd]>(.*)</t[hd]>", row) for row in rows] == expected


def test_a_mistyped_path_and_a_folder_with_no_run_are_refused(tmp_path):
    with pytest.raises(InputError, match="no run there has finished a step"):
        write_report(tmp_path)
    with pytest.raises(InputError, match="no file or folder"):
        write_report([made_up_run(tmp_path / "a", steps=1), tmp_path / "b"])


def test_a_repeated_seed_and_an_unfinished_run_show(tmp_path):
    first, second = ending_at(tmp_path / "a"), ending_at(tmp_path / "b")
    (second / "metrics.jsonl").write_text('{"step": 4, "reward": 0.5}\n')
    (row,) = table_of(first, second)
    assert (row["seeds"], row["steps done"], row["seconds"]) == ("1 in 2 runs", "4 to 10", "50")


def test_runs_whose_files_were_edited_are_not_taken_for_seeds(tmp_path):
    folders = [ending_at(tmp_path / name, seed=seed, reward="/r.py:f") for seed, name in enumerate("abc")]
    for folder, code in zip(folders, ["first", "first", "edited"], strict=True):
        (folder / "reward.py").write_text(code)
    rows = [(row["reward"], row["seeds"]) for row in table_of(*folders)]
    assert rows == [("…/r.py:f (version 1)", "2"), ("…/r.py:f (version 2)", "1")]


def test_seeds_share_a_row_whatever_their_budgets_and_servers(tmp_path):
    first = ending_at(tmp_path / "a", max_cost_usd=9, replica_urls=["http://one"])
    (row,) = table_of(first, ending_at(tmp_path / "b", seed=1, replica_urls=["http://other"]))
    assert row["seeds"] == "2"


@pytest.mark.parametrize("change", [{"model_revision": "bb"}, {"inputs": {"init-adapter/a.safetensors": "ff"}}])
def test_other_weights_under_one_name_are_not_taken_for_seeds(tmp_path, change):
    folders = [ending_at(tmp_path / name, seed=seed, init_adapter="/start") for seed, name in enumerate("abc")]
    recorded = {"id": "x", "model_revision": "aa", "inputs": {"init-adapter/a.safetensors": "00"}}
    for folder, own in zip(folders, [{}, {}, change], strict=True):
        write_json(folder / "run.json", json.loads((folder / "run.json").read_text()) | recorded | own)
    assert [row["seeds"] for row in table_of(*folders)] == ["2", "1"]


def test_the_stored_runs_of_every_release_are_reported_together(tmp_path):
    text = write_report(ROOT / "tests/stored", tmp_path).text
    assert all(f"{name}: " in text for name in ("format-1-whole", "release-0.2", "release-0.3"))


def test_columns_are_single_settings_without_local_folders(tmp_path):
    first = ending_at(tmp_path / "a", trl={"top_p": 0.9, "epsilon": 0.1}, reward=["boxed", "/home/me/r.py:tidy"])
    rows = table_of(first, ending_at(tmp_path / "b", trl={"epsilon": 0.1}))
    assert [list(row.items())[1:3] for row in rows] == [
        [("reward", '["boxed", "…/r.py:tidy"]'), ("trl.top_p", "0.9")],
        [("reward", "boxed"), ("trl.top_p", "default")],
    ]


def test_a_key_that_is_newer_than_a_run_is_no_difference_and_unrelated_runs_go_by_name(tmp_path):
    old = ROOT / "data/runs/bottlenecks/capped"
    recipe = {key: value for key, value in load_run(old).recipe.items() if key != "steps"}
    newer = made_up_run(tmp_path / "a", 25, **recipe | {"eval_dataset": "toy"})
    assert list(table_of(old, newer)[0])[:3] == ["runs", "eval_dataset", "seeds"]
    other = made_up_run(tmp_path / "b", 2, rank=2, alpha=3, group_size=3, replicas=5, max_tokens=9, temperature=0.5)
    assert list(table_of(old, other)[1].items())[:2] == [("runs", "b"), ("seeds", "1")]


def test_names_and_settings_stay_text_in_the_terminal_and_in_markdown(tmp_path):
    name = "\x1b]0;title\x07\x9b2J\r\n# <img src=x> [a](b) `c` __d__ *e* | &amp; ~~f~~ \\ \u202e"
    first = made_up_run(tmp_path / "runs" / name, steps=2, prompt_suffix=name)
    rows = [*read_rows(first / "metrics.jsonl"), {"step": 3, "reward": 1}]
    (first / "metrics.jsonl").unlink()
    append_rows(first / "metrics.jsonl", [row | {f"rewards/{name}": 1, "rewards/b": 1} for row in rows])
    with (made_up_run(tmp_path / "runs/plain", steps=2) / "rollouts.jsonl").open("a") as rollouts:
        print(json.dumps({"step": 2, "group": 9, "completion": "\ud800"}), file=rollouts)
    write_json(tmp_path / "runs" / f"{name} begun" / "run.json", {})
    report = write_report(tmp_path / "runs")
    spelt_out = r"\x1b]0;title\x07\x9b2J\r\n# <img src=x> [a](b) `c` __d__ *e* | &amp; ~~f~~ \ \u202e"
    assert report.text.replace("\n", "").isprintable() and report.text.count(spelt_out) == 6
    as_html = spelt_out.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert rendered(report.folder).count(as_html) == 6
    assert summary(replace(load_run(first), name="not UTF-8 \udcff"), []).startswith(r"not UTF-8 \udcff: ")
