"""Recomputes a report's figures from the run's recorded rollouts, with none of the kit's own arithmetic."""

import json
import re
import tempfile
from statistics import fmean

from pytest import approx

from lorakit.analysis import load_run, plots, write_report
from lorakit.runfolder import read_rows
from lorakit.runfolder.older import REWARD_NAMES

FIGURES = {
    "reward": lambda row: row["reward"],
    "completions/mean_length": lambda row: row["tokens"],
    "completions/clipped_ratio": lambda row: row["finish_reason"] == "length",
}


def page_data(report):
    page = (report.folder / "report.html").read_text(encoding="utf-8")
    return json.loads(re.search(r"^const DATA = (.*);$", page, re.MULTILINE)[1])


def check_report(out):
    """For a run with keep_rollouts="all" and two steps or more. It writes nothing into the run."""
    rollouts = read_rows(out / "rollouts.jsonl")
    for row in rollouts:
        row["rewards"] = {REWARD_NAMES.get(name, name): value for name, value in (row.get("rewards") or {}).items()}
    terms = {name for row in rollouts for name in row["rewards"]}
    figures = FIGURES | {f"rewards/{name}": lambda row, name=name: row["rewards"].get(name) for name in terms}

    def values(name, first, last):
        found = [figures[name](row) for row in rollouts if first <= row["step"] <= last]
        return [value for value in found if value is not None]

    with tempfile.TemporaryDirectory() as folder:
        report = write_report(out, folder)
        (shown,) = page_data(report)["runs"]
    _check_text(report.text, values, terms, rollouts[-1]["step"])
    _check_curves(shown["curves"], values, figures)
    _check_bold_line(out, values)
    _check_held_out(out, report.text, shown["evaluations"])


def _check_text(text, values, terms, last_step):
    def agrees(pattern, name, stretches, within, scale=1):
        printed = [float(number) for number in re.search(pattern, text).groups()]
        assert printed == approx([scale * fmean(values(name, *each)) for each in stretches], abs=within), name

    number = r"(-?\d+\.?\d*)"
    if alone := re.search(r"This is the mean of step (\d+)\.", text):  # no other step had a reward
        assert len(values("reward", 1, last_step)) == len(values("reward", int(alone[1]), int(alone[1])))
        agrees(rf"Reward: {number}", "reward", [(1, last_step)], 0.00051)
    else:
        named = re.search(r"means of steps? (\d+)(?: to (\d+))? and of steps? (\d+)(?: to (\d+))?\.", text)
        ends = [(int(named[n]), int(named[n + 1] or named[n])) for n in (1, 3)]
        assert ends[0][1] < ends[1][0]
        agrees(rf"Reward: {number} to {number}", "reward", ends, 0.00051)
        agrees(rf"length went from {number} to {number} tokens", "completions/mean_length", ends, 0.051)
        left_out = [1 - len(values("reward", *each)) / len(values("completions/mean_length", *each)) for each in ends]
        printed = re.findall(r"(\d+)% of the rollouts got no reward", text)
        assert list(map(int, printed)) == approx([100 * share for share in left_out if share], abs=0.51)
        for term in terms if len(terms) > 1 else []:
            agrees(rf"`{re.escape(term)}` went from {number} to {number},", f"rewards/{term}", ends, 0.00051)

    cut_off = "completions/clipped_ratio"  # every step has it, whether or not it has a reward
    size = min(max(3, last_step // 10), last_step // 2)
    early, late = (1, size), (last_step - size + 1, last_step)
    if fmean(values(cut_off, *late)) >= 0.1 or fmean(values(cut_off, *early)) > 0.25:
        agrees(r"Replies cut off: (\d+)%.*\n.*, (\d+)% of.*\n.* was (\d+)%", cut_off, [late, late, early], 0.51, 100)
    else:
        assert "Replies cut off" not in text
    assert "approximate" not in text


def _check_curves(curves, values, figures):
    firsts = [0, *curves["steps"]]
    for name in figures:
        for place, last in enumerate(curves["steps"]):
            expected = values(name, firsts[place] + 1, last)
            assert curves["weights"][name][place] == len(expected), (name, last)
            if expected:
                assert curves["values"][name][place] == approx(fmean(expected), rel=1e-3, abs=1e-6), (name, last)


def _check_bold_line(out, values):
    axes = plots.learning(load_run(out)).axes[0]
    window = int(re.search(r"mean of (\d+) steps", axes.get_ylabel())[1])
    steps, means = axes.lines[1].get_data()
    for place, last in enumerate(steps):
        first = steps[max(0, place + 1 - window)]
        assert means[place] == approx(fmean(values("reward", first, last)), abs=1e-6), last


def _check_held_out(out, text, drawn):
    """Only the first few problems' tries are recorded. They vouch for `per_problem`, and that for the score."""
    rows = [row for row in read_rows(out / "eval.jsonl") if row.get("per_problem") and row["reliable"]]
    tries = read_rows(out / "eval_rollouts.jsonl")
    scores = {}
    for row in rows:
        recorded = [one for one in tries if one["step"] == row["step"] and one["reward"] is not None]
        for problem in {one["problem"] for one in recorded}:
            rewards = [one["reward"] for one in recorded if one["problem"] == problem]
            assert row["per_problem"][problem] == approx(fmean(rewards), abs=1e-4)
        scores[row["step"]] = fmean(mean for mean in row["per_problem"] if mean is not None)
    assert {row["step"]: row["reward"] for row in drawn if row["step"] in scores} == approx(scores, abs=1e-4)
    if len(scores) > 1:
        printed = re.search(r"Held-out score: (-?[\d.]+) to (-?[\d.]+)", text).groups()
        assert list(map(float, printed)) == approx([scores[min(scores)], scores[max(scores)]], abs=0.0006)
