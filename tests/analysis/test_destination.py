"""Where a report goes, what it may replace, and what it may give away."""

import subprocess
import sys
from pathlib import Path

import pytest

from lorakit.analysis import write_report
from lorakit.analysis.destination import RECORD, default_folder, write_files
from lorakit.errors import InputError
from lorakit.runfolder import append_rows
from support.made_up_run import scored_run, solving

FIRST = {"report.md": b"first", "report.html": b"<title>lorasync report</title>"}
SECOND = {"report.md": b"second", "report.html": b"<title>lorasync report</title> second"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def test_a_report_on_several_runs_leaves_each_runs_own_alone(tmp_path):
    first, second = (scored_run(tmp_path / name, solving(50)) for name in "ab")
    own = contents(write_report(first).folder)
    assert write_report([first, second]).folder == tmp_path / "report-a-vs-b"
    assert contents(first / "report") == own


def test_each_set_of_runs_has_a_folder_of_its_own(tmp_path):
    many = [f"a-long-name-{number}" for number in range(30)]
    sets = [["r1/seed0", "r4/seed0"], ["r1/seed0", "r8/seed0"], many, many[:-1]]
    folders = {default_folder([tmp_path / name for name in names]) for names in sets}
    assert len(folders) == len(sets) and all(len(folder.name) < 100 for folder in folders)


def test_a_report_replaces_its_own_files_and_leaves_others_there(tmp_path):
    write_files(tmp_path, FIRST)
    (tmp_path / "notes.md").write_bytes(b"mine")
    write_files(tmp_path, SECOND)
    assert contents(tmp_path) == SECOND | {"notes.md": b"mine"}


@pytest.mark.parametrize("edited", [True, False])
def test_a_file_that_the_user_wrote_or_edited_is_refused_and_nothing_changes(tmp_path, edited):
    if edited:
        write_files(tmp_path, FIRST)
    (tmp_path / "report.md").write_bytes(b"mine!")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"replace report\.md in .* Rename .* --out"):
        write_files(tmp_path, SECOND)
    assert contents(tmp_path) == before

    (tmp_path / "report.md").rename(tmp_path / "mine.md")
    write_files(tmp_path, SECOND)
    assert contents(tmp_path) == SECOND | {"mine.md": b"mine!"}


def test_a_report_with_no_record_is_kept_whole_beside_the_new_one(tmp_path):
    write_files(tmp_path, FIRST)
    (tmp_path / RECORD).unlink()
    assert write_files(tmp_path, SECOND)
    assert contents(tmp_path / "set-aside/1") == FIRST and contents(tmp_path) == SECOND


def test_an_interrupted_report_does_not_look_edited(tmp_path, monkeypatch):
    write_files(tmp_path, FIRST)
    rename = Path.replace

    def interrupted(staged, target):
        if target.name == "report.html":
            raise KeyboardInterrupt
        return rename(staged, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        write_files(tmp_path, SECOND)
    write_files(tmp_path, FIRST)
    assert contents(tmp_path) == FIRST


def test_no_private_setting_or_local_folder_is_in_any_file(tmp_path):
    for name in "ab":
        out = scored_run(
            tmp_path / "SECRET" / name,
            solving(50),
            engine="vllm",
            vllm_args=["--api-key", f"SECRET-{name}"],
            replica_urls=[f"https://SECRET-{name}.example"],
            replica_token_env="SECRET",
            namespace="SECRET",
            bucket="SECRET",
            trackio="SECRET/space",
            model=f"/home/SECRET-{name}/model",
            dataset="https://me:SECRET@example.org/data.csv?token=SECRET",
            reward=["boxed", f"/home/SECRET-{name}/reward.py:score"],
            trl={"logging_dir": "/home/SECRET/logs"},
        )
        append_rows(out / "sync.jsonl", [{"event": "warning", "message": "SECRET", "url": "SECRET"}])
        append_rows(out / "eval.jsonl", [{"step": 4, "reward": 0.5, "error": "SECRET"}])
        append_rows(out / "rollouts.jsonl", [{"step": 4, "group": 0, "url": "SECRET"}])
    (tmp_path / "SECRET/broken").mkdir()
    (tmp_path / "SECRET/broken/run.json").write_text("{")
    (tmp_path / "SECRET/broken/metrics.jsonl").write_text("")
    report = write_report(tmp_path / "SECRET")
    assert "Left out: broken" in report.text and "…/model (version 2)" in report.text
    for content in contents(report.folder).values():
        assert b"SECRET" not in content and b"vllm_args" not in content and bytes(tmp_path) not in content


def test_a_report_needs_no_torch_and_is_utf_8_whatever_the_locale(tmp_path):
    out = scored_run(tmp_path / "run", solving(50), system_prompt="数学")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "HOME": str(Path.home())}
    code = "import sys; sys.modules['torch'] = None\n"
    code += "from lorakit.analysis import write_report; write_report(sys.argv[1])._repr_html_()"
    subprocess.run([sys.executable, "-c", code, out], env=ascii_only, check=True)
    assert "±" in (out / "report/report.md").read_text(encoding="utf-8")
