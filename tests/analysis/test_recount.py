"""Every figure on rewards, lengths and cut-off replies equals what the recorded rollouts give."""

import random
from statistics import fmean

import pytest

from lorakit.analysis import load_run, page
from lorakit.runfolder import read_rows
from support.made_up_run import made_up_run, replace_rows
from support.recount import FIGURES, check_report


def uneven_run(out, steps, keep_rollouts="all"):
    """Steps of 2 to 40 rollouts, of which the small ones score high. A judge leaves some unscored."""
    made_up_run(out, steps, keep_rollouts=keep_rollouts)
    rng = random.Random(steps)
    rollouts, metrics = [], []
    for step in range(1, steps + 1):
        size = rng.choice([2, 7, 40])
        rows = []
        for number in range(size):
            terms = {"boxed": float(rng.random() < 3 / size), "judge": rng.random() if number % 3 == 0 else None}
            tokens = rng.randint(1, 48) if size < 40 else rng.choice([5, 48])
            row = {"step": step, "group": number % 2, "prompt": "?", "completion": str(number), "tokens": tokens}
            row["finish_reason"] = "length" if tokens == 48 else "stop"
            rows.append(row | {"rewards": terms, "reward": None if number % 5 == 4 else terms["boxed"]})
        rollouts += rows

        logged = {"step": step, "count/rollouts": size, "batch/samples_per_step": size}
        columns = {name: list(map(figure, rows)) for name, figure in FIGURES.items()}
        columns |= {f"rewards/{term}": [row["rewards"][term] for row in rows] for term in ("boxed", "judge")}
        for name, values in columns.items():
            known = [value for value in values if value is not None]
            logged[name] = fmean(known)
            if name.startswith("reward"):
                logged[f"count/{name}"] = len(known)
        metrics.append(logged)
    replace_rows(out / "rollouts.jsonl", rollouts)
    replace_rows(out / "metrics.jsonl", metrics)
    return out


def as_trl_logs(out):
    """With no counts but its own, and figures that belong to other steps."""
    rows = read_rows(out / "metrics.jsonl")
    skewed = dict.fromkeys(FIGURES, 0.0)
    replace_rows(out / "metrics.jsonl", [{k: v for k, v in row.items() if "count/" not in k} | skewed for row in rows])


@pytest.mark.parametrize("steps", [2, 10, 45])
def test_the_report_agrees_with_the_rollouts(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(page, "MOST_POINTS", 20)  # so the longest has several steps to a point
    check_report(uneven_run(tmp_path, steps))


def test_trls_own_figures_are_counted_again_from_the_rollouts(tmp_path):
    as_trl_logs(uneven_run(tmp_path, 10))
    check_report(tmp_path)


def test_a_step_whose_rollouts_are_only_a_sample_keeps_its_logged_figure(tmp_path):
    as_trl_logs(uneven_run(tmp_path, 10, keep_rollouts=2))
    replace_rows(tmp_path / "rollouts.jsonl", read_rows(tmp_path / "rollouts.jsonl")[:-1])
    lengths = load_run(tmp_path).series("completions/mean_length")
    assert lengths[10] == 0 and (lengths.loc[:9] > 0).all()
