"""Divides a cache's memory between the layers with a sliding window and the others.

The best division depends on how long the sequences are, and no plan knows that. So every layer starts with
the same pages. When sequences wait for pages, what the running ones use is measured, and if another division
would hold many more of them, they finish and the cache is made again.
"""

from collections.abc import Sequence as SequenceOf
from typing import NamedTuple, Self

from batchgen.engine.kernels.interface import Heads
from batchgen.engine.pages import pages_for
from batchgen.engine.scheduler import Scheduler
from batchgen.engine.windows import first_in_sight, pages_in_sight

LEAST_GAIN = 1.2  # in sequences that fit
_SAMPLE_EVERY = 16  # of the steps in which a sequence waits
_STRAGGLERS = 1 / 16  # of the running sequences. These are preempted, so that a long answer holds nothing up
_FREE_PAGES = 4  # times what is in use, where every layer has a window and ordinary pages take no memory


class Division(NamedTuple):
    num_pages: int
    num_twins: int


class Balance:
    def __init__(self, num_pages: int, window: int, share: float) -> None:
        """The memory is that of `num_pages` in every layer, and `share` of it is in those with a window."""
        self.window = window
        self._memory, self._share = num_pages, share
        self._division = Division(num_pages, num_pages)
        self._planned: tuple[Division, int] | None = None  # and how many sequences may still be running then
        self._patience = 1  # how many batches it measures before it decides
        self._sampled_at = -_SAMPLE_EVERY
        self._samples: list[tuple[int, int, int]] = []  # pages, twins and sequences
        self._num_finished = 0

    @classmethod
    def of(cls, layers: SequenceOf[Heads], num_pages: int) -> Self | None:
        """None if no layer has a window. If windows differ, the widest counts for all."""
        if not (windows := [each.window for each in layers if each.window]):
            return None
        windowed = sum(each.key_value * each.dim for each in layers if each.window)
        return cls(num_pages, max(windows), windowed / sum(each.key_value * each.dim for each in layers))

    def review(self, scheduler: Scheduler, num_finished: int) -> Division | None:
        """Called between steps. Returns the new division once it is time for it."""
        if self._planned:
            division, stragglers = self._planned
            if len(scheduler.running) > stragglers:
                return None
            self._division, self._planned, self._sampled_at = division, None, -_SAMPLE_EVERY
            self._patience *= 2
            return division
        if scheduler.num_refusals and scheduler.num_refusals >= self._sampled_at + _SAMPLE_EVERY:
            self._sampled_at = scheduler.num_refusals
            self._samples.append(self._in_use(scheduler))
        self._num_finished += num_finished if self._samples else 0
        if self._samples and self._num_finished >= self._patience * self._samples[-1][2]:
            pages, twins, _ = (sum(each) / len(each) for each in zip(*self._samples, strict=True))
            self._samples, self._num_finished = [], 0
            better = self._better(pages, twins, scheduler.limits.max_batch_tokens)
            if better and scheduler.waiting:
                self._planned = better, int(_STRAGGLERS * len(scheduler.running))
                scheduler.is_admitting = False
        return None

    def _in_use(self, scheduler: Scheduler) -> tuple[int, int, int]:
        running, in_sight = scheduler.running, set[int]()
        for sequence in running:
            in_sight.update(sequence.table[first_in_sight(sequence.num_computed, self.window) :])
        pages = scheduler.pool.num_pages - scheduler.pool.num_available
        return max(1, pages), max(1, len(in_sight)), len(running)

    def _better(self, pages: float, twins: float, step_tokens: int) -> Division | None:
        """For sequences that together use this many of each."""
        memory, share, now = self._memory, self._share, self._division
        # For a step's tokens, which all have twins until it ends, and for the window before a shared prefix.
        reserve = pages_for(step_tokens) + pages_in_sight(self.window) + 1
        scale = (memory - share * reserve) / ((1 - share) * pages + share * twins)
        room = now.num_twins - reserve if now.num_pages > memory else memory
        if scale < LEAST_GAIN * min(now.num_pages / pages, room / twins):
            return None
        num_twins = min(memory, int(scale * twins) + reserve)
        num_pages = (memory - share * num_twins) / (1 - share) if share < 1 else _FREE_PAGES * scale * pages
        return Division(max(memory, int(num_pages)), num_twins) if num_twins > reserve else None
