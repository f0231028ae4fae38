"""report.html in a real browser."""

import html
import os
import re

import pytest

from lorakit.analysis import load_run, write_report
from lorakit.runfolder import append_rows
from support import ROOT
from support.browser import chromium, find_chromium
from support.made_up_run import made_up_run, scored_run

pytestmark = pytest.mark.slow

MARKUP = (
    "\n</script><script>window.ran = 1</script><!--<script><img src=x.png onerror='window.ran = 1'>"
    '<b>bold</b> &amp; "quotes" `${1}` $& {/* the data */} \u2028 数学 🙂 \\u003c'
    "</pre></noscript></iframe><!-- the text -->\x1b[2J"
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
    assert shows(load_run(out).rollouts)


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
    append_rows(folder / "metrics.jsonl", [{"step": 41, "reward": 1, f"rewards/{MARKUP[1:]}": 1, "rewards/b": 1}])
    report = write_report(folder)
    browser.open(page := report.folder / "report.html")
    assert browser.texts(".group[open] pre") == [MARKUP, MARKUP] and browser.texts("#late-tries pre") == [MARKUP]
    assert browser.texts("h1") == ["<i>run"] and MARKUP in browser.texts("#settings td")
    assert browser.texts("img") == [] and browser.run("window.ran") is None

    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{report._repr_html_()}", encoding="utf-8")
    browser.open(tmp_path / "notebook.html")
    assert browser.run("document.querySelector('iframe').srcdoc") == page.read_text()
    assert not browser.run("document.querySelector('pre').checkVisibility()")
    browser.run("document.querySelectorAll('iframe, style').forEach((node) => node.remove())")  # as if untrusted
    assert "Trust Notebook" in browser.run("document.body.innerText") and browser.texts("pre") == [report.text]

    scriptless = f'<iframe sandbox="allow-same-origin" srcdoc="{html.escape(page.read_text())}"></iframe>'
    (tmp_path / "viewer.html").write_text(f"<meta charset=utf-8>{scriptless}", encoding="utf-8")
    browser.open(tmp_path / "viewer.html")
    shown = browser.run("document.querySelector('iframe').contentDocument.body.innerText")
    assert "Trust HTML" in shown and shown.endswith(report.text)


@pytest.fixture(scope="module")
def several(out, tmp_path_factory):
    """Two seeds of one recipe, a run of another whose reward stays at 0, and a bare log."""
    folder = tmp_path_factory.mktemp("several")
    seed, other = made_up_run(folder / "seed", seed=1), made_up_run(folder / "other", learning_rate=0.01)
    append_rows(other / "metrics.jsonl", [{"step": s, "reward": 0, "batch/groups_per_step": 4} for s in range(1, 41)])
    bare = ROOT / "data/runs/bottlenecks/capped/metrics.jsonl"
    return write_report([out, seed, other, bare], folder / "all").folder / "report.html"


@pytest.mark.parametrize("width", [1280, 360])
def test_several_runs_are_compared_in_a_table_and_none_is_cut_off(browser, several, width):
    browser.open(several, width)
    assert browser.texts("#compared td[data-heading=learning_rate]") == [
        "●\xa0●\xa00.003",
        "●\xa00.01",
        "●\xa0not recorded",
    ]
    assert browser.texts("#compared td[data-heading=seeds]") == ["2", "1", "1"]
    assert browser.texts("#verdicts summary b").count("trainer-bound") == 2
    assert browser.texts(".chart.wide .legend > span")[0] == "learning_rate=0.003, seeds ●\xa00 ●\xa01"
    browser.run("document.querySelectorAll('details').forEach((node) => node.open = true)")
    edges = browser.run("[...document.querySelectorAll('td, .card')].map((node) => node.getBoundingClientRect().right)")
    assert max(edges) <= width


def test_a_click_on_a_runs_curve_opens_that_runs_rollouts(browser, several):
    browser.open(several)
    browser.enter("text", "left over")
    browser.click(".chart.wide path[stroke='#E69F00']")  # at its middle, between steps 20 and 21
    assert re.match(r"Step 2[01] of other: 2 of its 4 groups", browser.texts("#clicked")[0])
    assert browser.texts("#groups-run :checked") == ["other"] and len(browser.texts(".group")) == 2


def test_two_seeds_have_a_colour_and_a_name_each_and_a_click_on_a_faint_curve_opens_its_run(browser, tmp_path):
    """At step 20 the faint line of `jumpy` lies just above the bold line of `steady`, and far from its own."""
    rewards = {"steady": lambda step: 0.8, "jumpy": lambda step: 0.9 if step == 20 else 0.1}
    for seed, (name, reward) in enumerate(rewards.items()):
        folder = made_up_run(tmp_path / name, seed=seed)
        append_rows(folder / "metrics.jsonl", [{"step": step, "reward": reward(step)} for step in range(1, 41)])
        (folder / "eval.jsonl").unlink()
    browser.open(write_report([tmp_path / name for name in rewards]).folder / "report.html")
    assert browser.texts(".chart.wide .legend > span")[:2] == ["●\xa0steady", "●\xa0jumpy"]
    browser.click(".chart.wide path[stroke='#E69F00'][opacity='0.25']", across=19 / 39, down=0)
    assert browser.texts("#clicked")[0].startswith("Step 20 of jumpy")


def test_a_mostly_unscored_evaluation_is_a_cross_and_no_error_bar_is_promised(browser, tmp_path):
    folder = scored_run(tmp_path / "run", [1.0] + [None] * 15, start=[0.5])
    browser.open(write_report(folder).folder / "report.html")
    assert len(browser.texts(".chart.wide .unreliable")) == 1 and "mostly unscored" in browser.texts(".legend")[0]
    assert not browser.texts(".error-bar") and "Error bars" not in browser.texts("#curves-note")[0]


def test_a_bold_line_counts_each_step_by_its_rollouts(browser, tmp_path):
    folder = made_up_run(tmp_path / "run", steps=4)
    rows = [{"step": 3, "reward": 1, "count/reward": 30}, {"step": 4, "reward": 0, "count/reward": 10}]
    append_rows(folder / "metrics.jsonl", rows)
    browser.open(write_report(folder).folder / "report.html")
    assert browser.run("linesOf(PANELS[0])[0].smooth.at(-1).y") == 0.75


def test_charts_follow_their_box_on_a_page_that_was_loaded_while_hidden(browser, out, tmp_path):
    hidden = (out / "report/report.html").read_text().replace("<main>", "<main hidden>")
    (tmp_path / "hidden.html").write_text(hidden)
    browser.open(tmp_path / "hidden.html")
    browser.run("document.querySelector('main').hidden = false")
    browser.wait_until_drawn()
    assert browser.run("document.querySelector('.chart.wide svg').viewBox.baseVal.width") > 1000
    browser.click(".chart.wide circle:nth-of-type(2)")  # the evaluation of step 10
    assert browser.texts(".group summary b") == ["step 10"] * 2


def test_a_run_with_tools_shows_its_calls_its_rewards_and_what_broke_off(browser, tmp_path):
    folder = made_up_run(tmp_path / "run", steps=4)
    figures = {"reward": 0, "tools/call_frequency": 1.5, "rewards/Desk": 0}
    names = {3: "rewards/BoxedReward", 4: "rewards/boxed"}
    append_rows(folder / "metrics.jsonl", [{"step": step, name: 1, **figures} for step, name in names.items()])
    row = {"step": 4, "group": 9, "prompt": "?", "completion": "f()", "reward": 0, "finish_reason": "tool_error"}
    append_rows(folder / "rollouts.jsonl", [row])
    browser.open(write_report(folder).folder / "report.html")
    assert "Tool calls a rollout" in browser.texts(".chart h3")
    assert sorted(browser.texts(".chart:has([aria-label='Each reward']) .legend span")) == ["Desk", "boxed"]
    browser.enter("kind", "broken")
    assert browser.texts(".group .bad") == ["broken off: a tool call failed"] and len(browser.texts(".group")) == 1


def test_a_large_run_is_sampled_from_end_to_end_and_says_so(browser, tmp_path):
    folder = made_up_run(tmp_path / "large", steps=600, groups=1, reply_bytes=300)
    page = write_report(folder, sample_kb=100).folder / "report.html"
    assert page.stat().st_size < 200_000 < (folder / "rollouts.jsonl").stat().st_size / 5
    browser.open(page)
    assert "20 of 600 recorded groups, one in 32" in browser.texts("#sample")[0]
    assert browser.texts(".group summary b")[::19] == ["step 600", "step 1"]
    assert [title.split()[1] for title in browser.texts("#held-out h3")] == ["0", "600"]
