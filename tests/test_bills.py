"""The task of notebook 13: its files are what their script makes, and its reward is as strict as the text says."""

import csv
import re
import runpy
import shutil

from support import ROOT

FOLDER = ROOT / "notebooks/bills"
score = runpy.run_path(FOLDER / "reward.py")["score"]


def rows(name):
    return list(csv.DictReader((FOLDER / name).read_text().splitlines()))


def test_the_files_are_what_the_script_makes(tmp_path):
    runpy.run_path(shutil.copy(FOLDER / "make_orders.py", tmp_path), run_name="__main__")
    made = {file.name: file.read_text() for file in tmp_path.glob("*.csv")}
    assert len(made) == 3 and made == {file.name: file.read_text() for file in FOLDER.glob("*.csv")}


def test_held_out_orders_share_no_goods_and_no_wording_with_training():
    script = runpy.run_path(FOLDER / "make_orders.py")
    assert not set(script["wordings"](True)) & set(script["wordings"](False))
    assert not set(script["GOODS"]) & set(script["HELD_OUT_GOODS"])
    remarks = {re.sub(r"\d", "", row["prompt"].partition(". ")[2]) for row in rows("examples.csv")}
    assert len(remarks) == 12  # as the notebook says


def test_every_example_earns_the_reward_and_no_trick_does():
    totals = {row["prompt"]: row["total"] for row in rows("orders.csv")}
    assert all(score(row["formula"], row["prompt"], totals[row["prompt"]]) for row in rows("examples.csv"))
    order = "2 mugs at 4 euros each. Come at 8 pm."
    for reply in ("8", "4+4", "5+3", "2*4.", "2*4\n", "2*4 or 2+4", "2**3", "2*4+8", order, "__import__('os')", ""):
        assert score(reply, order, 8) == 0, reply
