"""In simulation: equal policies are seldom called different, and a real difference is found."""

import functools

import numpy as np
import pandas as pd
import pytest

from lorakit.analysis import Run, noise
from lorakit.analysis.comparison import Side, ranking
from lorakit.analysis.held_out import Score
from lorakit.analysis.progress import held_out_verdict

TRIALS = 1000
ONE_IN_TWENTY = 0.05 + 2 * (0.05 * 0.95 / TRIALS) ** 0.5  # with the simulation's own error

# Each gives the problems' mean rewards, from how easy each problem is.
REWARDS = {
    "a coin": lambda rng, ease: rng.random(len(ease)) < 0.5,
    "0 or 1": lambda rng, ease: rng.random(len(ease)) < ease,
    "0 or 1, four tries": lambda rng, ease: rng.binomial(4, ease) / 4,
    "seldom 1": lambda rng, ease: rng.random(len(ease)) < ease / 15,
    "skewed": lambda rng, ease: ease * rng.lognormal(0, 2, len(ease)),
}


@pytest.fixture(autouse=True)
def remembered_quantiles(monkeypatch):
    monkeypatch.setattr(noise, "t_quantile", functools.cache(noise.t_quantile))


def score(rewards, step=0, paired=True):
    rewards = np.asarray(rewards, float)
    error = rewards.std(ddof=1) / len(rewards) ** 0.5
    return Score(step, rewards.mean(), error, len(rewards), 1, per_problem=rewards.tolist() if paired else None)


def how_often(trial, problems, trials=TRIALS):
    """Each trial draws its own problems."""
    rng = np.random.default_rng(0)
    return np.mean([trial(rng, rng.beta(0.7, 0.7, problems)) for _ in range(trials)])


def with_skill(ease, skill):
    return np.clip(ease + skill, 0, 1)


def is_called_different(rows):
    run = Run("run", pd.DataFrame())
    sides = [Side(str(number), [run] * len(scores), scores) for number, scores in enumerate(rows)]
    return ranking(sides).answer.startswith("yes")


@pytest.mark.parametrize(
    ("chance", "freedom", "tabled"), [(0.05, 1, 12.706), (0.05, 4, 2.776), (0.001, 5, 6.869), (0.05, 10**6, 1.960)]
)
def test_students_t_is_the_tables(chance, freedom, tabled):
    assert noise.t_quantile(chance, freedom) == pytest.approx(tabled, abs=0.001)


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("problems", [6, 20, 200])
@pytest.mark.parametrize("reward", REWARDS)
def test_two_runs_of_one_policy_are_called_different_one_time_in_twenty_at_most(reward, problems, paired):
    def trial(rng, ease):
        one, other = (score(REWARDS[reward](rng, ease), paired=paired) for _ in range(2))
        return noise.difference([one], [other]).is_real

    assert how_often(trial, problems) <= ONE_IN_TWENTY


@pytest.mark.parametrize(("reward", "rows"), [("a coin", 3), ("a coin", 12), ("skewed", 6)])
def test_so_is_the_best_row_of_a_sweep(reward, rows):
    def trial(rng, ease):
        return is_called_different([[score(REWARDS[reward](rng, ease))] for _ in range(rows)])

    assert how_often(trial, 60, trials=500) <= 0.05


@pytest.mark.parametrize("seeds", [(2, 2), (3, 3), (3, 1)])
@pytest.mark.parametrize("luck_of_a_seed", [0.02, 0.15])
def test_so_are_rows_whose_seeds_differ_by_luck(seeds, luck_of_a_seed):
    def trial(rng, ease):
        def seed():
            return score(rng.binomial(4, with_skill(ease, rng.normal(0, luck_of_a_seed))) / 4)

        return is_called_different([[seed() for _ in range(count)] for count in seeds])

    assert how_often(trial, 200, trials=500) <= 0.05


def test_so_is_a_run_that_stands_still_though_its_best_score_is_its_luckiest():
    def trial(rng, ease):
        scores = [score(REWARDS["a coin"](rng, ease), step) for step in range(6)]
        return not held_out_verdict(scores, last_step=5).answer.endswith("within noise")

    assert how_often(trial, 200) <= ONE_IN_TWENTY


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_real_difference_is_found_and_the_interval_holds_it(seeds):
    def gap(rng, ease):
        better, worse = ([score(rng.binomial(4, p) / 4) for _ in range(seeds)] for p in (0.9 * ease + 0.1, 0.9 * ease))
        return noise.difference(better, worse)

    assert how_often(lambda *draw: gap(*draw).is_real, 200, trials=300) > 0.95
    assert how_often(lambda *draw: abs((found := gap(*draw)).mean - 0.1) <= found.margin, 200, trials=300) >= 0.95


def test_pairing_finds_what_the_spread_between_problems_would_hide():
    ease = np.linspace(0, 0.9, 50)
    assert noise.difference([score(ease + 0.05)], [score(ease)]).is_real
    assert not noise.difference([score(ease + 0.05, paired=False)], [score(ease)]).is_real


def test_only_problems_that_both_scored_count():
    some = Score(0, 1.0, tries=1, per_problem=[None] * 10 + [1.0] * 10)
    found = noise.difference([some], [score([0] * 10 + [1] * 10)])
    assert (found.mean, found.problems, found.is_real) == (0, 10, False)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (Score(0, 0.0, tries=1, per_problem=[0.0] * 5 + [None] * 3), "at least 6 problems"),
        (Score(0, 0.0, tries=16, per_problem=[0.0] * 8), "same eval_samples"),
        (Score(0, 0.0, tries=1), "no standard error"),
    ],
)
def test_no_interval_is_made_up(other, reason):
    with pytest.raises(noise.CannotTell, match=reason):
        noise.difference([score([1] * 8)], [other])
