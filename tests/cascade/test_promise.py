from fractions import Fraction
from itertools import combinations
from math import comb

import numpy as np
import pytest

from batchgen.cascade.promise import Promise, forecast, share


@pytest.mark.parametrize(
    ("rows", "budget", "size"), [(1000, 50, 200), (10**6, 50_000, 500), (30, 3, 25), (90, 9, 5)]
)
def test_a_sample_may_show_as_many_wrong_rows_as_exact_counting_allows(rows, budget, size):
    def chance(most):
        ways = sum(comb(budget + 1, k) * comb(rows - budget - 1, size - k) for k in range(most + 1))
        return Fraction(ways, comb(rows, size))

    tolerated = Promise(rows, budget, 0.05).tolerated(size)
    assert chance(tolerated) <= Fraction(1, 20) < chance(tolerated + 1)


@pytest.mark.parametrize("wrong", range(13))
def test_over_every_possible_sample_the_bound_fails_no_more_often_than_the_risk(wrong):
    promise, end = Promise(12, 4, 0.2), 20
    positions = np.array([*range(wrong), *[end] * (12 - wrong)])
    results = [promise.cutoff(positions[list(sample)], end) for sample in combinations(range(12), 5)]
    assert np.mean([(positions < cutoff).sum() > bound for cutoff, bound in results]) <= 0.2
    assert max(bound for _, bound in results) <= 4


@pytest.mark.parametrize("table", ["noisy", "hard", "wrong where surest"])
def test_over_many_samples_the_promise_holds_and_is_not_needlessly_strict(table):
    rows, generator = 2000, np.random.default_rng(0)
    chance = {"noisy": 0.07, "hard": np.linspace(0, 0.5, rows), "wrong where surest": np.arange(rows) < 150}
    positions = np.where(generator.random(rows) < chance[table], np.arange(rows), rows)
    promise = Promise(rows, 100, 0.1)
    cutoffs = [promise.cutoff(positions[promise.sample(300, generator)], rows)[0] for _ in range(500)]
    assert 0.02 < np.mean([(positions < cutoff).sum() > 100 for cutoff in cutoffs]) <= 0.1


def test_a_sample_too_small_to_show_anything_allows_nothing():
    assert Promise(1000, 50, 0.05).cutoff(np.full(20, 1000), 1000) == (0, 0)


def test_the_forecast_tests_more_rows_of_a_closer_call_and_none_of_a_hopeless_one():
    def planned(doubt):
        return forecast(Promise(50_000, 2500, 0.05), np.full(1000, doubt), np.ones(1000, np.int64), 50_000)

    assert 0 < planned(0.001).size < planned(0.025).size
    assert (planned(np.inf).size, planned(np.inf).cost) == (0, 50_000)


def test_a_share_has_its_exact_interval():
    assert share(10, 10, "x") == {"rows": 10, "x": 1.0, "interval": [round(0.025**0.1, 4), 1.0]}
