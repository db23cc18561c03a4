"""Decides what each step computes.

There are no prefill and decode phases. Each sequence has tokens that are not yet computed, and a step
spends one budget on them, oldest sequence first.
"""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.admission import Forecast, Lengths
from batchgen.engine.pages import PAGE_SIZE, Match, PagePool, no_pages, pages_for
from batchgen.engine.sequence import Choice, Sequence

LOOKAHEAD = 128  # sequences that may wait beyond those that the next steps will take
NO_STATE = -1  # in place of a slot, where a sequence begins; the kernels know it too


@dataclass(frozen=True)
class Limits:
    max_batch_tokens: int
    max_sequences: int
    share_prefixes: bool = True
    num_states: int = 0  # for a model with recurrent layers


@dataclass(frozen=True)
class Draft:
    """Guessed tokens that go through the model after a sequence's own, and the choices that follow them."""

    tokens: tuple[int, ...] = ()
    choices: tuple[Choice, ...] = ()


@dataclass(slots=True)
class Chunk:
    sequence: Sequence
    start: int
    stop: int
    chooses: bool  # it reaches the sequence's last token
    draft: Draft = Draft()


class PageCopy(NamedTuple):
    source: int
    target: int
    tokens: int


class StateSpan(NamedTuple):
    """A run of a step's tokens, maybe empty, that takes a recurrent state from one slot to another."""

    first: int
    end: int
    source: int
    target: int


@dataclass
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    spans: list[StateSpan] = field(default_factory=list)
    drafted: list[Chunk] = field(default_factory=list)  # the chunks that have a draft
    num_tokens: int = 0
    twins: NDArray[np.int32] | None = None  # each page's in the layers with a window, if they have their own

    @property
    def choosing(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.chooses]

    @property
    def choices(self) -> list[Choice]:
        """In the order of the batch's choosers. Valid until the step's tokens are taken."""
        if not self.drafted:
            return [chunk.sequence.choice for chunk in self.chunks if chunk.chooses]
        return [each for chunk in self.choosing for each in (chunk.sequence.choice, *chunk.draft.choices)]


class Scheduler:
    """Tokens can be shared from the moment they are scheduled, in the same step too.

    That is safe because each layer writes all of a step's keys and values, then makes its copies, and
    only then attends. So a prefix is computed once even when all its rows arrive together.
    """

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.is_admitting = True
        self.num_preemptions = 0
        self.num_refusals = 0  # steps in which a sequence had to wait for pages
        self.lengths = Lengths()
        self._most_admitted = 0  # in one step
        self._budget = 0  # the greatest `max_tokens` so far
        self._forecasts: dict[int | None, tuple[Forecast, int]] = {}  # this step's, with the room at the time

    @property
    def capacity(self) -> int:
        """How many sequences it can make use of, running or waiting."""
        return self.limits.max_sequences

    @property
    def hungry(self) -> bool:
        """Whether the next steps could use more sequences than are waiting."""
        waiting = len(self.waiting)
        return waiting < LOOKAHEAD + 2 * self._most_admitted and waiting + len(self.running) < self.capacity

    def schedule(self) -> Step:
        return self._schedule(self.running, self.limits.max_sequences)

    def schedule_beside(self, away: Container[Sequence], most: int) -> Step | None:
        """A step for `most` sequences or fewer and none of `away`, or None if it might preempt one."""
        present = [sequence for sequence in self.running if sequence not in away][:most]
        short = [each for each in present if len(each.tokens) > PAGE_SIZE * len(each.table)]
        needed = sum(pages_for(len(each.tokens)) - len(each.table) for each in short)
        return self._schedule(present, most) if needed <= self._num_available else None

    def add_draft(self, step: Step, chunk: Chunk, draft: Draft) -> None:
        """Lengthen one of the step's chunks, unless that would exceed the budget or make pages scarce."""
        table, length = chunk.sequence.table, pages_for(chunk.stop + len(draft.tokens))
        has_pages = length <= len(table) or length - len(table) + len(self.running) <= self._num_available
        if draft.tokens and has_pages and step.num_tokens + len(draft.tokens) <= self.limits.max_batch_tokens:
            self.pool.extend(table, length)
            chunk.draft = draft
            step.drafted.append(chunk)
            step.num_tokens += len(draft.tokens)

    def complete(self, step: Step) -> None:
        self._release_sources(step)
        for chunk in step.chunks:
            chunk.sequence.num_computed = chunk.stop

    def abandon(self, step: Step) -> None:
        """Undo a step that failed part-way. Its pages may hold anything, so everything starts again."""
        self._release_sources(step)
        while self.running:
            self.preempt()
        self.pool.forget()

    def retire_finished(self) -> list[Sequence]:
        if finished := [sequence for sequence in self.running if sequence.finished]:
            self.running = [sequence for sequence in self.running if not sequence.finished]
            self.lengths.learn(finished)
            for sequence in finished:
                self._release(sequence)
        return finished

    def take_over(self, other: "Scheduler") -> None:
        """Its sequences, which start again, and what it has learnt."""
        other.abandon(Step())
        self.waiting, self.lengths, self._budget = other.waiting, other.lengths, other._budget
        self.num_preemptions = other.num_preemptions

    def withdraw(self, sequence: Sequence) -> None:
        """Forget a waiting sequence."""
        self.waiting.remove(sequence)

    def preempt(self) -> None:
        """Take the youngest sequence's pages. It keeps its tokens, and is the next to be admitted."""
        sequence = self.running.pop()
        self._release(sequence)
        sequence.table, sequence.num_computed = no_pages(), 0
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    @property
    def _num_available(self) -> int:
        return self.pool.num_available

    def _schedule(self, running: list[Sequence], most: int) -> Step:
        step, self._forecasts = Step(), {}
        budget = self.limits.max_batch_tokens
        preemptions = self.num_preemptions
        for sequence in running:  # preemption shortens this list from the far end
            stop = min(len(sequence.tokens), sequence.num_computed + budget)
            if budget == 0 or (
                stop > PAGE_SIZE * len(sequence.table) and not self._make_room(sequence, stop)
            ):
                break
            budget -= self._extend(sequence, stop, step)
        has_pages = self.num_preemptions == preemptions
        before = len(self.running)
        while has_pages and budget and len(step.chunks) < most and (admitted := self._admit(step)):
            budget -= self._extend(admitted, min(len(admitted.tokens), admitted.num_computed + budget), step)
        self._most_admitted = max(self._most_admitted, len(self.running) - before)
        step.num_tokens = self.limits.max_batch_tokens - budget
        return step

    def _make_room(self, sequence: Sequence, stop: int) -> bool:
        while not self._can_allocate(pages_for(stop) - len(sequence.table)):
            gave_way = self.running[-1] is sequence
            self.preempt()
            if gave_way:
                return False
        return True

    def _can_allocate(self, count: int) -> bool:
        """For a running sequence."""
        return count <= self._num_available

    def _admit(self, step: Step) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.limits.max_sequences or not self.is_admitting:
            return None
        sequence = self.waiting[0]
        self._budget = min(max(self._budget, sequence.request.max_tokens), self.pool.num_pages * PAGE_SIZE)
        match = self._match(sequence) if self.limits.share_prefixes else Match(no_pages())
        if not self._has_room(sequence, match, step):
            if self.running:
                self.num_refusals += 1
                return None
            match = self._alone(sequence, match)
        self._place(sequence, match, step)
        self.running.append(self.waiting.popleft())
        return sequence

    def _has_room(self, sequence: Sequence, match: Match, step: Step) -> bool:
        """Now, with a spare page for each of the step's sequences, and as they all grow."""
        idle = self.pool.count_idle(match)
        needed = pages_for(len(sequence.tokens)) - len(match.whole) + idle + len(step.chunks)
        later = self._need_to_come(sequence, len(match.whole) - idle, self.pool.num_available)
        return later is not None and self._can_spare(max(needed, later))

    def _need_to_come(
        self, sequence: Sequence, num_borrowed: int, available: int, most_each: int | None = None
    ) -> int | None:
        """How many of the `available` pages will be taken at the peak with the sequence. None for not yet."""
        if most_each not in self._forecasts:
            growth = (len(self.running) + 1) * pages_for(self._budget)
            if pages_for(len(sequence.tokens)) - num_borrowed + growth <= available or not self.running:
                return 0
            self._forecasts[most_each] = (
                Forecast(self.lengths, self.running, self._budget, most_each),
                available,
            )
        forecast, then = self._forecasts[most_each]
        if most_each is None and forecast.is_rushed(self.pool.num_pages, self.pool.num_pages - then):
            return None
        forecast.add(sequence, num_borrowed)
        return forecast.peak - (then - available)

    def _can_spare(self, count: int) -> bool:
        """For the first of the waiting sequences."""
        return count <= self.pool.num_available

    def _alone(self, sequence: Sequence, match: Match) -> Match:
        """As much of the match as lets it fit for certain, which is all but a copy's source."""
        return Match(match.whole)

    def _place(self, sequence: Sequence, match: Match, step: Step) -> None:
        sequence.table, sequence.num_borrowed = (
            match.whole,
            len(match.whole) - self.pool.count_idle(Match(match.whole)),
        )
        sequence.num_computed = length = match.length
        sequence.num_shared = min(sequence.num_shared, length)
        self.pool.hold(sequence.table)
        if match.partial is not None:
            self.pool.hold([match.partial])
            self.pool.extend(sequence.table, len(sequence.table) + 1)
            step.copies.append(PageCopy(match.partial, sequence.table[-1], match.partial_length))

    def _extend(self, sequence: Sequence, stop: int, step: Step) -> int:
        start = sequence.num_computed
        if stop > PAGE_SIZE * len(sequence.table):
            self.pool.extend(sequence.table, pages_for(stop))
        self._publish(sequence, start, stop, step)
        step.chunks.append(Chunk(sequence, start, stop, stop == len(sequence.tokens)))
        return stop - start

    def _match(self, sequence: Sequence) -> Match:
        return self.pool.match(sequence.tokens)

    def _publish(self, sequence: Sequence, start: int, stop: int, step: Step) -> None:
        """Let later sequences share the tokens that have just been scheduled."""
        if start < sequence.num_given and self.limits.share_prefixes:
            num_settled = pages_for(sequence.num_given) if stop >= sequence.num_given else stop // PAGE_SIZE
            settled = min(stop, num_settled * PAGE_SIZE)
            self.pool.publish(sequence.table, sequence.tokens, start // PAGE_SIZE, settled)

    def _release_sources(self, step: Step) -> None:
        for copy in step.copies:
            self.pool.release([copy.source])

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.table)
