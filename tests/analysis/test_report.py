import json
import shutil
from dataclasses import replace

import matplotlib.figure
import pandas as pd
import pytest

from lorakit.analysis import Run, equal_rewards, load_run, plots, write_report
from lorakit.analysis.learning import PUBLISHED_TASK
from lorakit.analysis.verdicts import verdicts
from lorakit.errors import InputError
from lorakit.runfolder import append_rows, read_rows
from support import ROOT
from support.made_up_run import evaluation, made_up_run, replace_rows, scored_run, solving

STORED = ROOT / "data/runs/bottlenecks/trainer-bound"


def summary(run, **options):
    return "\n\n".join([run.name, *map(str, verdicts(run, **options))])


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
    assert learnt_to_be_brief.index("Reward:") < learnt_to_be_brief.index("In steps 1 to 3 it was 70%")
    assert "cut off" not in summary(with_metrics({"completions/clipped_ratio": [0.2] * 10 + [0.05] * 15}))


def test_each_of_several_rewards_is_shown_and_boxed_is_one_under_both_its_names(tmp_path):
    def told(changes):
        with_metrics(changes).metrics.reset_index().to_json(tmp_path / "log.jsonl", orient="records", lines=True)
        return summary(load_run(tmp_path / "log.jsonl"))

    resumed = {"rewards/BoxedReward": [0.25] * 12 + [None] * 13, "rewards/boxed": [None] * 12 + [0.75] * 13}
    assert "` went from" not in told(resumed)
    text = told(resumed | {"rewards/tidy": 1.0})
    assert "`boxed` went from 0.250 to 0.750" in text and "`tidy` went from 1.000 to 1.000" in text


@pytest.mark.parametrize(
    ("solved", "trend", "tone"),
    [
        ([50, 70], "a real rise", "plain"),
        ([50, 53], "within noise", "plain"),
        ([50, 48], "within noise", "plain"),
        ([50, 35], "falling", "bad"),
        ([50, 80, 65], "falling", "bad"),
        ([50, 80, 77], "a real rise", "plain"),
    ],
)
def test_a_runs_start_is_tested_against_its_end_and_a_fall_is_bad_news(solved, trend, tone):
    rows = pd.DataFrame([evaluation(25 * step, solving(count)) for step, count in enumerate(solved)])
    found = verdicts(Run("run", load_run(STORED).metrics, evaluations=rows))
    (held_out,) = [verdict for verdict in found if verdict.question == "Held-out score"]
    assert held_out.answer.endswith(trend) and held_out.tone == tone and (found[0] is held_out) == (tone == "bad")
    assert f"changed by {(solved[-1] - 50) / 100:+.3f} (95% interval" in str(held_out) and "one seed" in str(held_out)


def test_scores_without_each_problems_are_tested_unpaired_and_say_so():
    rows = pd.DataFrame({"step": [0, 25], "reward": [0.2, 0.6], "reward_se": 0.04, "problems": 100})
    text = summary(Run("run", load_run(STORED).metrics, evaluations=rows))
    assert "a real rise" in text and "+0.288 to +0.512" in text and "not paired" in text


def test_a_run_of_ten_steps_has_its_true_trend():
    shares = [0.83] * 3 + [0.6] * 4 + [0.38] * 3
    text = summary(Run("run", pd.DataFrame({"completions/clipped_ratio": shares}, range(1, 11))))
    assert "In steps 8 to 10, 38% of the replies" in text and "In steps 1 to 3 it was 83%" in text
    assert "approximate" in text  # TRL's own figures, with no rollouts to count again


def rewrite(file, change):
    replace_rows(file, [row | change(row) for row in read_rows(file)])


def questions(out):
    return [verdict.question for verdict in verdicts(load_run(out))]


@pytest.mark.parametrize("evaluated", [True, False])
def test_partial_credit_for_one_reply_leads_the_report(tmp_path, evaluated):
    out = scored_run(tmp_path / "run", [0.4] * 100, steps=10, start=[0.1] * 100)
    assert questions(out)[0] == "Nothing is solved" and "One reply to every prompt" not in questions(out)
    rewrite(out / "metrics.jsonl", lambda row: {"reward": 0.04 * row["step"]})
    rewrite(out / "rollouts.jsonl", lambda row: {"reward": 0.04 * row["step"], "completion": "\\boxed{7}"})
    if not evaluated:
        (out / "eval.jsonl").unlink()
    assert questions(out)[:2] == ["Nothing is solved", "One reply to every prompt"]
    assert "rose from 0.080 to 0.360, but that is partial credit" in summary(load_run(out))


def test_right_replies_that_are_mostly_the_same_and_a_plain_penalty_raise_no_alarm(tmp_path):
    out = made_up_run(tmp_path / "run", steps=10, groups=10)
    label = {group: "no" if group else "yes" for group in range(10)}
    rewrite(out / "rollouts.jsonl", lambda row: dict.fromkeys(["answer", "completion"], label[row["group"]]))
    rewrite(out / "eval_rollouts.jsonl", lambda row: {"answer": "no", "completion": "no"})
    assert questions(out)[0] == "Reward"
    rewrite(out / "rollouts.jsonl", lambda row: {"completion": "no"})
    assert questions(out)[0] == "One reply to every prompt"

    out = scored_run(tmp_path / "penalty", [-3.0] * 100, start=[-9.0] * 100)
    rewrite(out / "metrics.jsonl", lambda row: {"reward": -3})
    assert questions(out)[0] == "Reward"


def test_a_failed_last_evaluation_leads_and_no_other_score_stands_in(tmp_path):
    out = scored_run(tmp_path / "run", final=None)
    assert questions(out)[0] == "Last evaluation"
    assert "Held-out score: 0.200 at step 0 of 4" in summary(load_run(out))
    replace_rows(out / "metrics.jsonl", read_rows(out / "metrics.jsonl")[:3])  # it is still training
    assert "Last evaluation" not in questions(out)


@pytest.mark.parametrize("has_the_flag", [True, False])
def test_a_mostly_unscored_evaluation_is_marked_and_decides_nothing(tmp_path, has_the_flag):
    run = load_run(scored_run(tmp_path / "run", [1.0] * 6 + [None] * 94))
    if not has_the_flag:
        run = replace(run, evaluations=run.evaluations.drop(columns=["reliable", "per_problem"]))
    text = summary(run)
    assert text.split("\n\n")[1].startswith("Mostly unscored evaluation: at step 4")
    assert "Held-out score: 0.200 at step 0 of 4" in text and "1.000 ±" not in text
    assert "held out, mostly unscored" in plots.learning(run).axes[0].get_legend_handles_labels()[1]


def test_held_out_problems_that_were_trained_on_are_bad_news():
    run = replace(load_run(STORED), about={"held_out": {"also_in_training": 12}})
    assert str(verdicts(run)[0]).startswith("Held-out problems that were not held out: 12")


def test_the_published_curve_is_left_out_where_it_does_not_apply():
    run = load_run(STORED)
    assert "published" not in summary(run) and "published curve" in summary(run, published_task=True)
    assert "published curve" in summary(Run("run", run.metrics, run.recipe | PUBLISHED_TASK))


def test_one_evaluation_of_one_problem_has_no_error_bar(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "run")
    append_rows(out / "eval.jsonl", [{"step": 0, "reward": 0.5, "reward_se": None}])
    assert "The one evaluation that counts gave 0.500 at step 0.\n" in write_report(out).text


def test_a_half_line_in_any_record_costs_only_that_line(tmp_path):
    out = made_up_run(tmp_path / "run")
    whole = load_run(out)
    sizes = len(whole.rollouts), len(whole.eval_rollouts), len(whole.routing)
    text = write_report(out).text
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
