"""Foresees how many pages the running sequences will need, from the lengths of the answers so far.

A sequence that is admitted because there is room now may be preempted when all have grown, and its tokens
are then computed again. To reserve each one's `max_tokens` would leave most of the cache empty instead.
So a sequence is admitted if the likely need, at every time to come, stays within the cache.

Time is counted in tokens, since every sequence gains about one a step.
"""

import math
import sys
from collections import deque
from collections.abc import Sequence as SequenceOf

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.pages import PAGE_SIZE, pages_for
from batchgen.engine.sequence import Sequence

REMEMBERED = 512  # answers. Sorted prompts drift, and so may the lengths of their answers
CAUTION = 1.0  # standard deviations of the need that are added to its mean
UNPACED_SHARE = 0.4  # of the cache. Below it the pace is not kept, since answers may have become shorter
_HORIZONS = np.unique(np.geomspace(1, 2**20, 280).astype(np.intp))  # in pages, each at most 5% past the last

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]


class Lengths:
    """How long answers are."""

    def __init__(self) -> None:
        self._lengths: deque[int] = deque(maxlen=REMEMBERED)
        self._sizes: deque[int] = deque(maxlen=REMEMBERED)  # the pages of their own that they ended with

    def learn(self, finished: SequenceOf[Sequence]) -> None:
        self._lengths += [each.num_output for each in finished]
        self._sizes += [len(each.table) - each.num_borrowed for each in finished]

    def survival(self, running: Ints, budget: int) -> Floats:
        """The chance that an answer goes on after 0, 1, ... `budget` tokens, by Kaplan and Meier's estimate.

        Short answers finish first, so those that are `running` count too, as far as they have come. So does
        an imagined one, which is all there is at first: it ends anywhere, or half the time at the budget.
        """
        ended, reached = (
            np.bincount(np.minimum(np.array(each, np.intp), budget), minlength=budget + 1)
            for each in (self._lengths, running)
        )
        at_risk = (ended + reached)[::-1].cumsum()[::-1]
        return np.cumprod(1 - (ended + 1 / (2 * budget + 2 - np.arange(budget + 1))) / (at_risk + 1))

    def page_steps(self) -> float:
        """The pages that a sequence holds, added up over its steps. 0 before any has finished."""
        steps, sizes = np.maximum(np.array(self._lengths), PAGE_SIZE), np.array(self._sizes)
        return float((steps * (sizes - steps / PAGE_SIZE / 2)).sum()) / max(1, len(sizes))


class Forecast:
    """The pages that some sequences will take beyond those they have, at each of several times to come."""

    def __init__(
        self, lengths: Lengths, running: SequenceOf[Sequence], budget: int, most_each: int | None = None
    ) -> None:
        """No answer is longer than `budget` tokens, and no sequence keeps more than `most_each` pages."""
        rows = np.array([_describe(each, each.num_borrowed) for each in running], np.intp).T
        self._most_each = most_each or sys.maxsize
        self._survival, self._page_steps = lengths.survival(rows[0], budget), lengths.page_steps()
        self._horizons = _HORIZONS[: _HORIZONS.searchsorted(pages_for(budget), "right")]
        self._mean, self._variance = self._need(rows)
        self._ages, self._num_added = rows[0], 0  # of those added, the ones that are just beginning

    def add(self, sequence: Sequence, num_borrowed: int) -> None:
        """One more, which has no pages yet but those that it shares."""
        mean, variance = self._need(np.array(_describe(sequence, num_borrowed))[:, None])
        self._mean, self._variance = self._mean + mean, self._variance + variance
        self._num_added += sequence.num_output < PAGE_SIZE

    @property
    def peak(self) -> int:
        return math.ceil(float((self._mean + CAUTION * np.sqrt(self._variance)).max()))

    def is_rushed(self, num_pages: int, num_used: int) -> bool:
        """Whether more have just begun than the cache could take if they kept coming at that pace.

        They would reach their peaks together, and the cache would be full only then.
        """
        gap = self._page_steps / num_pages  # between two beginnings, at the pace that just fills it
        lately = max(PAGE_SIZE, gap)
        is_many = (np.count_nonzero(self._ages < lately) + self._num_added + 0.5) * gap > lately
        return bool(is_many) and num_used + self.peak > UNPACED_SHARE * num_pages

    def _need(self, rows: Ints) -> tuple[Floats, Floats]:
        length, budget, held, size = rows[:, :, None]
        # A sequence takes a page as it begins to fill it.
        later = length + PAGE_SIZE * self._horizons - PAGE_SIZE // 2
        now, then = (self._survival.take(each, mode="clip") for each in (length, later))
        chance = then / now * (later < budget)
        size = np.minimum(size + self._horizons, self._most_each)
        mean = (chance * size).sum(axis=0) - np.minimum(held, self._most_each).sum()
        return mean, (chance * (1 - chance) * size**2).sum(axis=0)


def _describe(sequence: Sequence, num_borrowed: int) -> tuple[int, int, int, int]:
    """Its answer's tokens so far and at the most, its own pages, and those that its own tokens take."""
    return (
        sequence.num_output,
        sequence.request.max_tokens,
        max(0, len(sequence.table) - num_borrowed),
        pages_for(len(sequence.tokens)) - num_borrowed,
    )
