"""Decides what each step computes.

There are no prefill and decode phases. Each sequence has tokens that are not yet computed, and a step
spends one budget on them, oldest sequence first.
"""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from batchgen.engine.pages import PAGE_SIZE, Match, Page, PagePool, pages_for
from batchgen.engine.sequence import Choice, Sequence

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


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    start: int
    stop: int
    draft: Draft = Draft()

    @property
    def chooses(self) -> bool:
        return self.stop == len(self.sequence.tokens)


@dataclass(frozen=True)
class PageCopy:
    source: Page
    target: Page
    count: int


class StateSpan(NamedTuple):
    """A run of a step's tokens, maybe empty, that takes a recurrent state from one slot to another."""

    first: int
    end: int
    source: int
    target: int


@dataclass(frozen=True)
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    spans: list[StateSpan] = field(default_factory=list)

    @property
    def choosing(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.chooses]

    @property
    def choices(self) -> list[Choice]:
        """In the order of the batch's choosers. Valid until the step's tokens are taken."""
        return [each for chunk in self.choosing for each in (chunk.sequence.choice, *chunk.draft.choices)]

    @property
    def num_tokens(self) -> int:
        return sum(chunk.stop - chunk.start + len(chunk.draft.tokens) for chunk in self.chunks)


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
        self.num_preemptions = 0

    @property
    def capacity(self) -> int:
        """How many sequences it can make use of, running or waiting."""
        return self.limits.max_sequences

    def schedule(self) -> Step:
        return self._schedule(self.running, self.limits.max_sequences)

    def schedule_beside(self, away: Container[Sequence], most: int) -> Step | None:
        """A step for `most` sequences or fewer and none of `away`, or None if it might preempt one."""
        present = [sequence for sequence in self.running if sequence not in away][:most]
        needed = sum(max(0, pages_for(len(each.tokens)) - len(each.table)) for each in present)
        if not present and self.waiting:  # a lone sequence is admitted without looking
            needed = pages_for(len(self.waiting[0].tokens)) + 1
        return self._schedule(present, most) if needed <= self.pool.num_available else None

    def add_draft(self, step: Step, index: int, draft: Draft) -> None:
        """Lengthen one of the step's chunks, unless that would exceed the budget or make pages scarce."""
        chunk = step.chunks[index]
        needed = pages_for(chunk.stop + len(draft.tokens)) - len(chunk.sequence.table)
        has_pages = needed <= 0 or needed + len(self.running) <= self.pool.num_available
        if has_pages and step.num_tokens + len(draft.tokens) <= self.limits.max_batch_tokens:
            chunk.sequence.table += [self.pool.allocate() for _ in range(needed)]
            step.chunks[index] = replace(chunk, draft=draft)

    def complete(self, step: Step) -> None:
        for copy in step.copies:
            self.pool.release([copy.source])
        for chunk in step.chunks:
            chunk.sequence.num_computed = chunk.stop

    def abandon(self, step: Step) -> None:
        """Undo a step that failed part-way. Its pages may hold anything, so everything starts again."""
        for copy in step.copies:
            self.pool.release([copy.source])
        while self.running:
            self.preempt()
        self.pool.forget()

    def retire_finished(self) -> list[Sequence]:
        finished = [sequence for sequence in self.running if sequence.finished]
        self.running = [sequence for sequence in self.running if not sequence.finished]
        for sequence in finished:
            self._release(sequence)
        return finished

    def withdraw(self, sequence: Sequence) -> None:
        """Forget a waiting sequence."""
        self.waiting.remove(sequence)

    def preempt(self) -> None:
        """Take the youngest sequence's pages. It keeps its tokens, and is the next to be admitted."""
        sequence = self.running.pop()
        self._release(sequence)
        sequence.table, sequence.num_computed = [], 0
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _schedule(self, running: list[Sequence], most: int) -> Step:
        step = Step()
        budget = self.limits.max_batch_tokens
        preemptions = self.num_preemptions
        for sequence in running:  # preemption shortens this list from the far end
            stop = min(len(sequence.tokens), sequence.num_computed + budget)
            if budget == 0 or not self._make_room(sequence, stop):
                break
            budget -= self._extend(sequence, stop, step)
        has_pages = self.num_preemptions == preemptions
        while has_pages and budget and len(step.chunks) < most and (admitted := self._admit(step)):
            budget -= self._extend(admitted, min(len(admitted.tokens), admitted.num_computed + budget), step)
        return step

    def _make_room(self, sequence: Sequence, stop: int) -> bool:
        while not self._can_allocate(pages_for(stop) - len(sequence.table)):
            gave_way = self.running[-1] is sequence
            self.preempt()
            if gave_way:
                return False
        return True

    def _can_allocate(self, count: int) -> bool:
        return count <= self.pool.num_available

    def _admit(self, step: Step) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.limits.max_sequences:
            return None
        sequence = self.waiting[0]
        match = self._match(sequence) if self.limits.share_prefixes else Match()
        held = [*match.whole, match.partial] if match.partial else match.whole
        needed = pages_for(len(sequence.tokens)) - len(match.whole) + sum(not page.users for page in held)
        # A spare page for each of the step's sequences makes preemption rare.
        if needed + len(step.chunks) > self.pool.num_available:
            if step.chunks:
                return None
            match, held = Match(match.whole), match.whole  # alone, it always fits without a copy's source
        for page in held:
            self.pool.share(page)
        sequence.table, sequence.num_computed = list(match.whole), match.length
        sequence.num_shared = min(sequence.num_shared, match.length)
        if match.partial:
            sequence.table.append(self.pool.allocate())
            step.copies.append(PageCopy(match.partial, sequence.table[-1], match.partial_length))
        self.running.append(self.waiting.popleft())
        return sequence

    def _extend(self, sequence: Sequence, stop: int, step: Step) -> int:
        start, table = sequence.num_computed, sequence.table
        table += [self.pool.allocate() for _ in range(pages_for(stop) - len(table))]
        self._publish(sequence, start, stop, step)
        step.chunks.append(Chunk(sequence, start, stop))
        return stop - start

    def _match(self, sequence: Sequence) -> Match:
        return self.pool.match(sequence.tokens)

    def _publish(self, sequence: Sequence, start: int, stop: int, step: Step) -> None:
        """Let later sequences share the tokens that have just been scheduled."""
        if self.limits.share_prefixes and start < sequence.num_given:
            num_settled = pages_for(sequence.num_given) if stop >= sequence.num_given else stop // PAGE_SIZE
            self.pool.publish(sequence.table[:num_settled], sequence.tokens[:stop], start // PAGE_SIZE)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.table)
