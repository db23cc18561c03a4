"""The exact test behind the promise, and a forecast of what it will allow. docs/cascades.md has the argument.

The student's answers are put in order, the surest first. A row's position is that of its first wrong answer,
so a cutoff makes wrong exactly the rows whose position is before it.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv
from scipy.stats import binomtest, hypergeom

_MOST_TESTED = 50_000
_SIZES = 40
_QUANTILES = np.linspace(0.05, 0.95, 10)
_PESSIMISM = (1.0, 1.4)  # held-out rows are few, so the forecast also allows for a worse student
_SLACK = 1.02  # a larger sample says more about each label, and is taken when it costs about the same


@dataclass(frozen=True)
class Promise:
    """At most `budget` of `rows` rows are wrong, but for a chance of `risk`."""

    rows: int
    budget: int
    risk: float

    def tolerated(self, size: int) -> int:
        """How many wrong rows a sample may show. It is -1 when the sample is too small to show anything."""
        if self.budget >= self.rows:
            return size
        counts = np.arange(size * (self.budget + 1) // self.rows + 1)
        chances = np.exp(hypergeom.logpmf(counts, self.rows, self.budget + 1, size)).cumsum()
        return int(np.count_nonzero(chances <= self.risk)) - 1

    def sample(self, size: int, generator: np.random.Generator) -> NDArray[np.int64]:
        return generator.choice(self.rows, size, replace=False)

    def cutoff(self, positions: NDArray[np.int64], end: int) -> tuple[int, int]:
        """How many answers may stand, and how many rows they make wrong at most.

        `positions` are the sampled rows'. `end`, the number of answers, is that of a row with no wrong one.
        """
        size, wrong = len(positions), np.sort(positions[positions < end])
        if (tolerated := self.tolerated(size)) < len(wrong):
            cutoff = int(wrong[tolerated]) if tolerated >= 0 else 0
            return cutoff, self.budget if cutoff else 0

        def passes(budget: int) -> bool:
            return Promise(self.rows, budget, self.risk).tolerated(size) >= len(wrong)

        return end, bisect_left(range(min(self.budget, self.rows)), True, key=passes)


@dataclass(frozen=True)
class Forecast:
    """It only chooses the sample's size, so the promise does not rest on it."""

    size: int  # rows to test
    cost: float  # prompts that the model will answer, the test's included
    rest: float  # those of them that the student will be too unsure of


def forecast(
    promise: Promise, doubt: NDArray[np.float64], slots: NDArray[np.int64], prompts: int
) -> Forecast:
    """The cheapest test, from some or all of `prompts` in their order.

    `doubt` is the chance that an answer is wrong, or infinite where it may not be given.
    """
    usable = np.isfinite(doubt)
    if promise.budget >= promise.rows or not usable.any():
        rest = prompts * float(1 - usable.mean()) if len(doubt) else prompts
        return Forecast(0, rest, rest)
    wrong = np.cumsum((doubt * slots)[usable]) * prompts / len(doubt) / promise.rows
    repeats, counts = np.unique(slots, return_counts=True)
    options = [Forecast(0, prompts, prompts)]
    for size in np.unique(np.geomspace(1, min(promise.rows, _MOST_TESTED), _SIZES).astype(int)).tolist():
        if 0 <= (tolerated := promise.tolerated(size)) < size:
            # The share of wrong rows at the cutoff is an order statistic.
            reached = np.divide.outer(betaincinv(tolerated + 1, size - tolerated, _QUANTILES), _PESSIMISM)
            covered = float(np.searchsorted(wrong, reached).mean()) / len(doubt)
            unasked = float(np.average((1 - size / promise.rows) ** repeats, weights=counts))
            options.append(Forecast(size, prompts * (1 - covered * unasked), prompts * (1 - covered)))
    best = min(options, key=lambda each: each.cost)
    spare = min(best.cost * (_SLACK - 1), (prompts - best.cost) * (_SLACK - 1))
    return [each for each in options if each.cost <= best.cost + spare][-1] if spare else best


def share(right: int, rows: int, name: str) -> dict[str, object]:
    """With its exact 95% interval."""
    if not rows:
        return {"rows": 0, name: None, "interval": [0.0, 1.0]}
    interval = binomtest(right, rows).proportion_ci()
    return {"rows": rows, name: round(right / rows, 4), "interval": [round(float(x), 4) for x in interval]}
