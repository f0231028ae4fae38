"""report.html in a real browser."""

import os

import pytest

from lorakit.analysis import load_run, write_report
from lorakit.runfolder import append_rows
from support import ROOT
from support.browser import chromium, find_chromium
from support.made_up_run import made_up_run

pytestmark = pytest.mark.slow

MARKUP = (
    "\n</script><script>window.ran = 1</script><!--<script><img src=x.png onerror='window.ran = 1'>"
    '<b>bold</b> &amp; "quotes" `${1}` $& {/* the data */} \u2028 数学 🙂 \\u003c'
)


@pytest.fixture(scope="module")
def one_browser():
    if not (program := find_chromium()):
        reason = "Chromium is not on PATH. Install it, or name it in LORASYNC_CHROMIUM."
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with chromium(program) as browser:
        yield browser


@pytest.fixture
def browser(one_browser):
    yield one_browser
    assert not one_browser.seen("Runtime.exceptionThrown")
    assert len(one_browser.seen("Network.requestWillBeSent")) == 1  # the page itself


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = made_up_run(tmp_path_factory.mktemp("page") / "first")
    write_report(folder)
    return folder


@pytest.mark.parametrize("width", [1280, 360])
def test_verdicts_come_first_then_curves_with_error_bars_and_all_fits_the_window(browser, out, width):
    browser.open(out / "report/report.html", width)
    assert browser.texts("section:not([hidden]) > h2")[:2] == ["Verdicts", "Curves"]
    assert "0.200 to 0.900" in browser.texts(".verdict strong")
    assert len(browser.texts(".chart.wide .error-bar")) == 5
    assert browser.run("document.documentElement.scrollWidth") <= width


def test_groups_are_filtered_by_step_reward_and_text(browser, out):
    def shows(rows):
        groups = len(rows.groupby(["step", "group"]))
        return browser.texts("#count")[0].startswith(f"{len(rows)} rollouts in {groups} group")

    rows = load_run(out).rollouts
    browser.open(out / "report/report.html")
    assert shows(rows) and len(browser.texts(".group")) == 20
    browser.click("#more")
    assert len(browser.texts(".group")) == 40

    browser.enter("step-from", 5)
    browser.enter("step-to", 9)
    assert shows(rows := rows[rows.step.between(5, 9)])
    browser.enter("reward-to", 0)
    assert shows(rows[rows.reward == 0])
    browser.enter("text", "\\BOXED{")
    assert browser.texts(".group") == []
    browser.enter("reward-to", "")
    assert shows(rows[rows.reward == 1]) and set(browser.texts("mark")) == {"\\boxed{"}

    browser.click("#clear")
    browser.click(".chart.wide svg")
    assert browser.texts(".group summary b") == ["step 19"] * 2


def test_a_held_out_problem_is_shown_early_and_late(browser, out):
    tries = load_run(out).eval_rollouts.query("problem == 2").groupby("step").completion.agg(list)
    browser.open(out / "report/report.html")
    browser.run("document.getElementById('problem').selectedIndex = 2")
    browser.enter("early", 0)
    assert "What is 2 + 11?" in browser.texts("#problem-text")[0]
    assert (browser.texts("#early-tries pre"), browser.texts("#late-tries pre")) == (tries[0], tries[40])
    browser.enter("late", 1)
    assert browser.texts("#late-tries pre") == tries[10]


def test_whatever_a_run_holds_stays_text_on_the_page_and_in_a_notebook(browser, tmp_path):
    folder = made_up_run(tmp_path / "<i>run", prompt_suffix=MARKUP)
    row = {"step": 41, "prompt": MARKUP, "answer": MARKUP, "completion": MARKUP, "reward": None, "replica": None}
    append_rows(folder / "rollouts.jsonl", [row | {"group": 0, "rewards": {MARKUP: None, "b": float("nan")}}])
    append_rows(folder / "eval_rollouts.jsonl", [row | {"problem": 0}])
    report = write_report(folder)
    browser.open(report.folder / "report.html")
    assert browser.texts(".group[open] pre") == [MARKUP, MARKUP] and browser.texts("#late-tries pre") == [MARKUP]
    assert browser.texts("h1") == ["<i>run"] and MARKUP in browser.texts("#settings td")
    assert browser.texts("img") == [] and browser.run("window.ran") is None

    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{report._repr_html_()}", encoding="utf-8")
    browser.open(tmp_path / "notebook.html")
    assert browser.run("document.querySelector('iframe').srcdoc") == (report.folder / "report.html").read_text()
    assert browser.run("document.body.children.length") == 1


def test_several_runs_are_drawn_together_with_the_settings_that_differ(browser, out, tmp_path):
    other = made_up_run(tmp_path / "first", learning_rate=0.01)
    bare = ROOT / "data/runs/bottlenecks/capped/metrics.jsonl"
    browser.open(write_report([out, other, bare], tmp_path / "all").folder / "report.html")
    assert browser.texts("#differences td") == ["learning_rate", "0.003", "0.01", "not recorded"]
    assert browser.texts("#verdicts summary").count("trainer-bound") == 2
    labels = browser.texts(".chart.wide .legend span")
    assert len(set(labels)) == 5 and labels[-1] == "metrics: training"

    evaluated = made_up_run(tmp_path / "evaluated", eval_dataset="toy")
    browser.open(write_report([evaluated, bare.parent]).folder / "report.html")  # from before that key
    assert {"eval_dataset", "eval_every"} & set(browser.texts("#differences code")) == {"eval_dataset"}


def test_a_large_run_is_sampled_from_end_to_end_and_says_so(browser, tmp_path):
    folder = made_up_run(tmp_path / "large", steps=600, groups=1, reply_bytes=300)
    page = write_report(folder, sample_kb=100).folder / "report.html"
    assert page.stat().st_size < 200_000 < (folder / "rollouts.jsonl").stat().st_size / 5
    browser.open(page)
    assert "20 of 600 recorded groups, one in 32" in browser.texts("#sample")[0]
    assert browser.texts(".group summary b")[::19] == ["step 600", "step 1"]
    assert [title.split()[1] for title in browser.texts("#held-out h3")] == ["0", "600"]
