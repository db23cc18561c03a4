from itertools import product

import numpy as np
import pytest

from batchgen.quality import intervals
from batchgen.quality.intervals import chance_of_gap, difference, share


@pytest.mark.parametrize(
    ("right", "count", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)],
)
def test_one_cell_a_row_gives_wilsons_interval(right, count, low, high):
    assert share([(1, 1, right), (0, 1, count - right)]) == pytest.approx(
        (right / count, low, high), abs=1e-4
    )


def test_cells_that_always_agree_count_as_one():
    assert share([(8, 8, 30), (0, 8, 10)]) == pytest.approx(share([(1, 1, 30), (0, 1, 10)]))


def test_the_intervals_cover_the_truth_as_often_as_they_claim():
    generator, shares, gaps = np.random.default_rng(0), [], []
    for _ in range(600):
        ease = generator.beta(1.4, 0.6, 80)  # some rows are hard in every field; the mean is 0.7
        ours, theirs = generator.binomial(4, ease), generator.binomial(4, ease * 0.9)
        _, low, high = share([(hits, 4, 1) for hits in ours])
        shares.append(low <= 0.7 <= high)
        _, low, high = difference([(gap, 4, 1) for gap in theirs - ours])
        gaps.append(low <= -0.07 <= high)
    assert 0.92 < np.mean(shares) < 0.98 and 0.92 < np.mean(gaps) < 0.99


def test_the_p_value_is_that_of_flipping_every_rows_sign():
    gaps = [3, 2, 2, 1, 1, 1, 1, -1, -2, 0]
    sums = [abs(np.dot(signs, gaps)) for signs in product((-1, 1), repeat=len(gaps))]
    expected = np.mean(np.array(sums) >= sum(gaps))
    assert chance_of_gap({gap: gaps.count(gap) for gap in gaps}) == pytest.approx(expected)
    assert chance_of_gap({0: 50}) == 1


def test_the_approximation_for_many_rows_agrees_with_it(monkeypatch):
    exact = chance_of_gap({1: 540, -1: 470})
    monkeypatch.setattr(intervals, "_EXACT_UP_TO", 0)
    assert chance_of_gap({1: 540, -1: 470}) == pytest.approx(exact, rel=0.01)
