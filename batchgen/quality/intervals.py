"""How sure a score is. Cells of one row are right or wrong together, so rows are what is counted."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + LEVEL) / 2)
_EXACT_UP_TO = 5000

# How many rows have each pair of a score and a number of cells.
Tally = Sequence[tuple[int, int, int]]


def share(tally: Tally) -> tuple[float, float, float]:
    """Correct cells over all cells, and Wilson's interval at the sample size that their variance implies."""
    mean, variance, rows, cells = _ratio(tally)
    size = min(mean * (1 - mean) / variance, cells) if variance > 1e-18 else rows
    centre = mean + _Z**2 / (2 * size)
    spread = _Z * math.sqrt(mean * (1 - mean) / size + _Z**2 / (4 * size**2))
    low, high = ((centre + sign * spread) / (1 + _Z**2 / size) for sign in (-1, 1))
    return mean, max(low, 0.0), min(high, 1.0)


def difference(tally: Tally) -> tuple[float, float, float]:
    """The mean difference for a cell, and its interval.

    Half a row is added for each way of agreeing or not (Agresti and Min), so that a few rows that all agree
    do not give an interval of no width.
    """
    mean, _, rows, cells = _ratio(tally)
    size = cells / rows
    centre, variance, *_ = _ratio([*tally, (size, size, 0.5), (-size, size, 0.5), (0, size, 1)])
    spread = _Z * math.sqrt(variance)
    return mean, max(min(centre - spread, mean), -1.0), min(max(centre + spread, mean), 1.0)


def chance_of_gap(differences: Mapping[int, int]) -> float:
    """The two-sided p-value when each row's difference is as likely to have the other sign.

    `differences` counts the rows that have each one. With one cell in a row this is McNemar's exact test.
    """
    observed = abs(sum(gap * rows for gap, rows in differences.items()))
    if sum(abs(gap) * rows for gap, rows in differences.items()) > _EXACT_UP_TO:
        deviation = math.sqrt(sum(gap**2 * rows for gap, rows in differences.items()))
        return min(1.0, math.erfc((observed - 1) / deviation / math.sqrt(2)))
    chances = np.ones(1)  # of each sum of the gaps that fall to one side
    for gap, rows in differences.items():
        for _ in range(rows if gap else 0):
            chances = (np.pad(chances, (0, abs(gap))) + np.pad(chances, (abs(gap), 0))) / 2
    sums = 2 * np.arange(len(chances)) - (len(chances) - 1)
    return min(1.0, float(chances[np.abs(sums) >= observed].sum()))


def _ratio(tally: Sequence[tuple[float, float, float]]) -> tuple[float, float, float, float]:
    """The scores' sum over the cells' sum, its variance, and the numbers of rows and cells."""
    scores, sizes, counts = np.array(tally, float).T
    cells = float(sizes @ counts)
    mean = float(scores @ counts) / cells
    return mean, float((scores - mean * sizes) ** 2 @ counts) / cells**2, float(counts.sum()), cells
