"""Frees the keys and values that lie behind a sliding window.

Layers with a window get pages of their own. Each is the *twin* of an ordinary page and holds the same tokens,
but is kept only while that page is within some sequence's window, or may soon be.
"""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from batchgen.engine.pages import PAGE_SIZE, Match, PagePool, Table, no_pages, pages_for
from batchgen.engine.scheduler import Limits, Scheduler, Step
from batchgen.engine.sequence import Sequence

NO_TWIN = -1


def first_in_sight(num_computed: int, window: int) -> int:
    """The first page that the next token needs. One whole page always stays, for `Batch` to point gaps at."""
    return max(0, num_computed - max(window - 1, PAGE_SIZE)) // PAGE_SIZE


def pages_in_sight(window: int) -> int:
    """The most that a sequence has while it takes a token at a time."""
    return pages_for(max(window, PAGE_SIZE)) + 1


class TwinPool(PagePool):
    """A new page has a twin, and one reader. Unread twins are dropped least recently used first."""

    def __init__(self, num_pages: int, max_idle: int, num_twins: int) -> None:
        super().__init__(num_pages, max_idle)
        self.num_twins = num_twins
        self.twins = np.full(num_pages, NO_TWIN, np.int32)
        self._readers: dict[int, int] = {}  # by page
        self._unread = OrderedDict[int, None]()  # pages in the tree that still have their twins
        self._spare = list(reversed(range(num_twins)))

    @property
    def twins_available(self) -> int:
        return self.num_twins - len(self._readers)

    def has_twin(self, page: int) -> bool:
        return page in self._readers or page in self._unread

    def count_unread(self, pages: Iterable[int]) -> int:
        return sum(page in self._unread for page in pages)

    def extend(self, table: Table, length: int) -> None:
        first = len(table)
        super().extend(table, length)
        for page in table[first:]:
            if not self._spare:
                self._drop_twin(next(iter(self._unread)))
            self.twins[page], self._readers[page] = self._spare.pop(), 1

    def read(self, pages: Iterable[int]) -> None:
        """Keeps the twins of pages that the caller holds, until `leave`."""
        for page in pages:
            self._unread.pop(page, None)
            self._readers[page] = self._readers.get(page, 0) + 1

    def leave(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._readers[page] -= 1
            if not self._readers[page]:
                del self._readers[page]
                self._unread[page] = None
                if not self._contents[page]:
                    self._drop_twin(page)

    def _recycle(self, page: int) -> None:
        super()._recycle(page)
        if page in self._unread:
            self._drop_twin(page)

    def _drop_twin(self, page: int) -> None:
        del self._unread[page]
        self._spare.append(int(self.twins[page]))
        self.twins[page] = NO_TWIN


class WindowScheduler(Scheduler):
    """A prefix can be shared only as far as the window before its end still has its twins.

    Where sorted prompts have parted once, more will. So the twins before each such place are pinned, for as
    long as it is on the way of the latest prompt. If they were gone, that prompt computes them again.
    """

    pool: TwinPool

    def __init__(self, pool: TwinPool, limits: Limits, window: int) -> None:
        """The twins must suffice for a window and a whole step."""
        super().__init__(pool, limits)
        self._window = window
        self._first: dict[Sequence, int] = {}  # each running sequence reads its pages from this one on
        self._pinned: dict[int, int] = {}  # pages, by their places in a table
        self._to_pin: tuple[Sequence | None, range] = None, range(0)

    def complete(self, step: Step) -> None:
        super().complete(step)
        for chunk in step.chunks:
            sequence, first = chunk.sequence, first_in_sight(chunk.stop, self._window)
            if first > self._first[sequence]:
                self.pool.leave(sequence.table[self._first[sequence] : first])
                self._first[sequence] = first

    def abandon(self, step: Step) -> None:
        self._unpin(list(self._pinned))
        super().abandon(step)

    @property
    def _num_available(self) -> int:
        return min(self.pool.num_available, self.pool.twins_available)

    def _schedule(self, running: list[Sequence], most: int) -> Step:
        step = super()._schedule(running, most)
        step.twins = self.pool.twins
        return step

    def _can_allocate(self, count: int) -> bool:
        """Pins spare every later prompt its prefix, so they give way only to a sequence that is alone."""
        if count > self._num_available and len(self.running) == 1:
            self._unpin(list(self._pinned))
        return super()._can_allocate(count)

    def _match(self, sequence: Sequence) -> Match:
        match = self.pool.match(sequence.tokens)
        whole = match.whole
        if passed := [at for at, page in self._pinned.items() if at >= len(whole) or whole[at] != page]:
            self._unpin(passed)
            return self._match(sequence)  # which that may have shortened
        if all(map(self.pool.has_twin, self._in_sight(match))):
            return match
        usable, gap = 0, -1
        for index, page in enumerate(whole):
            if not self.pool.has_twin(page):
                gap = index
            elif first_in_sight((index + 1) * PAGE_SIZE, self._window) > gap:
                usable = index + 1
        return Match(whole[:usable])

    def _has_room(self, sequence: Sequence, match: Match, step: Step) -> bool:
        available, most_each = self.pool.twins_available, pages_in_sight(self._window)
        left = pages_for(len(sequence.tokens)) - len(match.whole)
        needed = min(left, most_each + pages_for(self.limits.max_batch_tokens)) + len(step.chunks)
        unread = self.pool.count_unread(self._in_sight(match))
        later = self._need_to_come(sequence, len(match.whole) - unread, available, most_each)
        fits = later is not None and max(needed + unread, later) <= available
        return fits and super()._has_room(sequence, match, step)

    def _alone(self, sequence: Sequence, match: Match) -> Match:
        self._unpin(list(self._pinned))
        if not self.limits.share_prefixes:
            return match
        whole = Match(self._match(sequence).whole)
        return whole if all(map(self.pool.has_twin, self._in_sight(whole))) else Match(no_pages())

    def _place(self, sequence: Sequence, match: Match, step: Step) -> None:
        self._first[sequence] = first_in_sight(match.length, self._window)
        self.pool.read(self._in_sight(match))
        known = self.pool.match(sequence.tokens).whole if self.limits.share_prefixes else no_pages()
        if len(known) > len(match.whole):  # the pages that it computes again will take their place
            self.pool.withdraw(known[len(match.whole)])
        stale = [at for at in self._pinned if at >= len(match.whole)]
        super()._place(sequence, match, step)
        self._unpin(stale)
        if not sequence.begun:
            places = range(first_in_sight(len(known) * PAGE_SIZE, self._window), len(known))
            self._to_pin = sequence, places

    def _publish(self, sequence: Sequence, start: int, stop: int, step: Step) -> None:
        super()._publish(sequence, start, stop, step)
        if sequence is self._to_pin[0]:
            places, table = self._to_pin[1], sequence.table
            for at in range(max(places.start, self._first[sequence]), min(places.stop, len(table))):
                if at not in self._pinned:
                    self._pinned[at] = table[at]
                    self.pool.hold([table[at]])
                    self.pool.read([table[at]])
            if len(table) >= places.stop:
                self._to_pin = None, range(0)

    def _release_sources(self, step: Step) -> None:
        self.pool.leave(copy.source for copy in step.copies)
        super()._release_sources(step)

    def _release(self, sequence: Sequence) -> None:
        self.pool.leave(sequence.table[self._first.pop(sequence) :])
        super()._release(sequence)

    def _in_sight(self, match: Match) -> list[int]:
        """The pages whose twins it takes to go on from the match."""
        whole = match.whole[first_in_sight(match.length, self._window) :]
        return [*whole] if match.partial is None else [*whole, match.partial]

    def _unpin(self, places: list[int]) -> None:
        for at in places:
            self.pool.leave([page := self._pinned.pop(at)])
            self.pool.release([page])
