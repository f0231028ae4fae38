import json
import shutil
import subprocess
import sys

import matplotlib.figure
import pandas as pd
import pytest

from lorakit.analysis import Run, equal_rewards, load_run, plots, write_report
from lorakit.analysis.learning import PUBLISHED_TASK
from lorakit.analysis.report import summary
from lorakit.analysis.verdicts import verdicts
from lorakit.errors import InputError
from lorakit.runfolder import append_rows
from support import ROOT
from support.made_up_run import made_up_run

STORED = ROOT / "data/runs/bottlenecks/trainer-bound"


def with_metrics(changes):
    run = load_run(STORED)
    return Run(run.name, run.metrics.assign(**changes), run.recipe)


@pytest.mark.parametrize("equal", [{"reward_std": 0.0}, {"batch/equal_reward_frac": 1.0}])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"reward": 0.0, "completions/clipped_ratio": 1.0}, "limit of 48 tokens: raise `max_tokens`"),
        ({"reward": 0.0}, "No reply earns a reward"),
        ({"reward": 1.0}, "too easy"),
        ({"reward": None}, "may return None"),
        ({}, "differs only between problems"),
    ],
)
def test_equal_rewards_come_first_with_their_cause_and_no_advice_on_speed(equal, changes, cause):
    assert "fast_step" in summary(with_metrics({}))
    text = summary(with_metrics(equal | changes))
    first = text.split("\n\n")[1]
    assert "every group has equal rewards" in first and cause in first
    assert "fast_step" not in text and "Bottleneck" not in text


def test_a_run_that_collapses_is_flagged_and_one_that_masters_its_task_is_not():
    stored = pd.DataFrame(json.loads((ROOT / "data/runs/long-run.json").read_text())["seed 0"]["metrics"])
    assert {equal_rewards(Run("a", stored.head(steps))).verdict for steps in range(3, 501)} == {"no"}
    assert "no more to teach" in summary(Run("a", stored.assign(reward_std=(stored.index < 400) / 10)))
    stored.loc[100:, ["reward", "reward_std"]] = 0.0
    assert equal_rewards(Run("a", stored.head(110))).verdict == "yes"


def test_held_out_scores_abandoned_rollouts_and_grader_failures_are_told(tmp_path):
    out = made_up_run(tmp_path / "run")
    assert "Abandoned" not in summary(load_run(out))
    abandoned = [(0, 3), (1, 20), (0, 4)]
    append_rows(out / "sync.jsonl", [{"event": "abandoned", "replica": r, "rollouts": n} for r, n in abandoned])
    append_rows(out / "metrics.jsonl", [{"step": s, "reward": 1, "reward/grader_failures_total": 2} for s in (41, 42)])
    text = summary(load_run(out))
    assert "Held-out score: 0.200 to 0.900" in text and "0.900 ± 0.040 at step 40" in text
    assert "Abandoned rollouts: 27" in text and "7 on replica 0, 20 on replica 1" in text
    assert "Grader failures: 4" in text


def test_replies_that_are_cut_off_come_first_though_some_groups_differ():
    first = summary(with_metrics({"completions/clipped_ratio": 0.72})).split("\n\n")[1]
    assert first.startswith("Replies cut off: 72% at max_tokens=48") and "Next: raise max_tokens" in first
    learnt_to_be_brief = summary(with_metrics({"completions/clipped_ratio": [0.7] * 10 + [0.0] * 15}))
    assert learnt_to_be_brief.index("Reward:") < learnt_to_be_brief.index("70% early on")
    assert "cut off" not in summary(with_metrics({"completions/clipped_ratio": [0.2] * 10 + [0.05] * 15}))


def test_each_of_several_rewards_is_shown_and_boxed_is_one_under_both_its_names():
    resumed = {"rewards/BoxedReward": [0.25] * 12 + [None] * 13, "rewards/boxed": [None] * 12 + [0.75] * 13}
    assert "went from" not in summary(with_metrics(resumed))
    text = summary(with_metrics(resumed | {"rewards/tidy": 1.0}))
    assert "`boxed` went from 0.250 to 0.750" in text and "`tidy` went from 1.000 to 1.000" in text


@pytest.mark.parametrize(
    ("scores", "error", "falling"),
    [
        ([0.5, 0.4], 0.04, True),
        ([0.5, 0.4], None, True),
        ([0.5, 0.49], 0.04, False),
        ([0.5, 0.77, 0.68], 0.028, True),
        ([0.5, 0.77, 0.72], 0.028, False),
    ],
)
def test_a_falling_held_out_score_is_bad_news(scores, error, falling):
    rows = pd.DataFrame({"step": range(len(scores)), "reward": scores, "reward_se": error})
    first = verdicts(Run("run", load_run(STORED).metrics, evaluations=rows))[0]
    assert (first.question, first.tone) == (("Held-out score", "bad") if falling else ("Reward", "plain"))


def test_the_published_curve_is_left_out_where_it_does_not_apply():
    run = load_run(STORED)
    assert "published" not in summary(run) and "published curve" in summary(run, published_task=True)
    assert "published curve" in summary(Run("run", run.metrics, run.recipe | PUBLISHED_TASK))


def test_one_evaluation_of_one_problem_has_no_error_bar(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "run")
    append_rows(out / "eval.jsonl", [{"step": 0, "reward": 0.5, "reward_se": None}])
    assert "The one evaluation gave 0.500 at step 0." in write_report(out).text


def test_a_half_line_in_any_record_costs_only_that_line(tmp_path):
    out = made_up_run(tmp_path / "run")
    whole = load_run(out)
    sizes = len(whole.rollouts), len(whole.eval_rollouts), len(whole.routing)
    text = summary(whole)
    for path in out.glob("*.jsonl"):
        first, *rest = path.read_text().splitlines(keepends=True)
        path.write_text("".join([first, first[:20] + "\n", *rest, first[:20]]))
    assert write_report(out).text == text
    run = load_run(out)
    assert (len(run.rollouts), len(run.eval_rollouts), len(run.routing)) == sizes and all(sizes)


def test_held_out_scores_are_drawn_with_error_bars_and_stay_in_view():
    axes = matplotlib.figure.Figure().subplots()
    plots.reward_curve(axes, [0.1, 0.2])
    plots.held_out_curve(axes, [])
    plots.held_out_curve(axes, [{"step": 0, "reward": 0.5, "reward_se": 0.25}, {"step": 2, "reward": 3}])
    ((_, _, (bars,)),) = axes.containers
    assert bars.get_segments()[0].tolist() == [[0, 0.25], [0, 0.75]] and axes.get_ylim()[1] > 3


def test_no_run_at_all_is_refused():
    with pytest.raises(InputError, match="at least one"):
        write_report([])


def test_analysis_needs_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['torch'] = None; import lorakit.analysis"], check=True
    )
