"""Schedules a model with recurrent layers, whose state cannot be paged.

A state stands for a whole prefix, so a prefix can be shared only where its state was kept. The requests
that are waiting show where later prompts will part from the one being computed, and a snapshot is taken
exactly there.
"""

from collections import deque
from dataclasses import dataclass
from itertools import chain

from batchgen.engine.pages import (
    PAGE_SIZE,
    TOKEN_BYTES,
    Match,
    PagePool,
    Table,
    common_text_length,
    no_pages,
    pages_for,
)
from batchgen.engine.scheduler import LOOKAHEAD, NO_STATE, Limits, Scheduler, StateSpan, Step
from batchgen.engine.sequence import Sequence

REMEMBERED = 32  # requests just begun: a branch that was missed for one of them may come up again
MOST_SNAPSHOTS = 16  # sorted prompts need only those along one path
LEAST_GAIN = 3  # in tokens; copying a state takes about as long as computing this many
STATE_SHARE_OF_MEMORY = 0.6  # the rest is for the attention layers' pages

Key = bytes  # tokens, in a form whose prefixes compare quickly


def states_within(allowance: int, state_bytes: int, sequences: int) -> int:
    """How many states to have, out of `allowance` bytes for all caches. 0 for a model that has none."""
    if not state_bytes:
        return 0
    return max(1, min(sequences + MOST_SNAPSHOTS, int(allowance * STATE_SHARE_OF_MEMORY) // state_bytes))


@dataclass(frozen=True)
class Snapshot:
    slot: int
    length: int
    pages: Table  # the attention layers' keys and values for the same prefix


class SnapshotScheduler(Scheduler):
    """Each running sequence and each snapshot has one of `limits.num_states` slots.

    A step's spans are run in order, so a snapshot can be used, and its slot used again, in the same step.
    """

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        super().__init__(pool, limits)
        assert limits.num_states
        spare = max(limits.num_states - limits.max_sequences, -(-(limits.num_states - 1) // 3))
        self._most_snapshots = min(spare, MOST_SNAPSHOTS) if limits.share_prefixes else 0
        self._most_running = limits.num_states - self._most_snapshots
        self._free = list(reversed(range(limits.num_states)))
        self._snapshots: dict[Key, Snapshot] = {}  # least recently used first
        self._slots: dict[Sequence, int] = {}
        self._keys: dict[Sequence, Key] = {}
        self._begun: deque[Key] = deque(maxlen=REMEMBERED)

    @property
    def capacity(self) -> int:
        """Some wait only so that their prefixes are known."""
        return min(self.limits.max_sequences, self._most_running) + LOOKAHEAD

    def abandon(self, step: Step) -> None:
        for key in list(self._snapshots):
            self._drop(key)
        super().abandon(step)

    def withdraw(self, sequence: Sequence) -> None:
        super().withdraw(sequence)
        self._keys.pop(sequence, None)

    def _admit(self, step: Step) -> Sequence | None:
        return super()._admit(step) if len(self.running) < self._most_running else None

    def _match(self, sequence: Sequence) -> Match:
        path = self._path(self._key(sequence))
        for key in reversed(path):  # a shorter prefix outlives a longer one
            self._snapshots[key] = self._snapshots.pop(key)
        whole, rest = divmod(self._snapshots[path[-1]].length, PAGE_SIZE) if path else (0, 0)
        needed = pages_for(len(sequence.tokens)) - whole
        if not self._free_pages(needed + len(self.running), spared=path) and not self.running:
            self._free_pages(self.pool.num_pages, spared=[])
            return Match(no_pages())
        pages = self._snapshots[path[-1]].pages if path else no_pages()
        return Match(pages[:whole], pages[whole] if rest else None, rest)

    def _can_allocate(self, count: int) -> bool:
        """Snapshots give way before a running sequence does."""
        if super()._can_allocate(count):
            return True
        has_others = len(self.running) > 1 and self.waiting
        return self._free_pages(count, self._path(self._key(self.waiting[0])) if has_others else [])

    def _can_spare(self, count: int) -> bool:
        return super()._can_spare(count) or self._free_pages(count, self._path(self._key(self.waiting[0])))

    def _publish(self, sequence: Sequence, start: int, stop: int, step: Step) -> None:
        """Take the sequence's state from `start` to `stop`, and leave snapshots on the way."""
        key = self._key(sequence)
        is_new = sequence not in self._slots
        if is_new:
            self._slots[sequence] = self._free.pop()
        source = slot = self._slots[sequence]
        if is_new:
            source = self._snapshots[key[: start * TOKEN_BYTES]].slot if start else NO_STATE
        offset = (step.spans[-1].end if step.spans else 0) - start
        for point in self._branch_points(key, start, stop) if start < sequence.num_given else ():
            if not self._make_space_for_snapshot(key):
                break
            snapshot = Snapshot(self._free.pop(), point, sequence.table[: pages_for(point)])
            self._snapshots[key[: point * TOKEN_BYTES]] = snapshot
            self.pool.hold(snapshot.pages)
            step.spans.append(StateSpan(offset + start, offset + point, source, slot))
            step.spans.append(StateSpan(offset + point, offset + point, slot, snapshot.slot))
            start, source = point, slot
        step.spans.append(StateSpan(offset + start, offset + stop, source, slot))
        if start < sequence.num_given <= stop:
            self._begun.append(key)

    def _release(self, sequence: Sequence) -> None:
        super()._release(sequence)
        self._free.append(self._slots.pop(sequence))
        del self._keys[sequence]

    def _key(self, sequence: Sequence) -> Key:
        """The tokens that it could take from a snapshot: all but the last, whose logits will be needed."""
        if sequence not in self._keys:
            self._keys[sequence] = sequence.tokens[:-1].tobytes()
        return self._keys[sequence]

    def _path(self, key: Key) -> list[Key]:
        """The snapshots that it starts with, shortest first."""
        return sorted(filter(key.startswith, self._snapshots), key=len)

    def _branch_points(self, key: Key, start: int, stop: int) -> list[int]:
        """The lengths, past `start` and up to `stop`, at which other prompts part from this one."""
        path = self._path(key)
        reached = len(path[-1]) // TOKEN_BYTES if path else 0
        others = list(chain(map(self._key, self.waiting), self._begun)) if self._most_snapshots else []
        points = []
        while (least := max(reached + LEAST_GAIN, start + 1)) <= min(stop, len(key) // TOKEN_BYTES):
            prefix = key[: least * TOKEN_BYTES]
            if not (others := [other for other in others if other.startswith(prefix)]):
                break
            reached = min(common_text_length(key, each) for each in (min(others), max(others))) // TOKEN_BYTES
            if reached <= stop:
                points.append(reached)
        return points

    def _make_space_for_snapshot(self, key: Key) -> bool:
        """Never at the cost of one along the same path, which more prompts share."""
        if len(self._snapshots) >= self._most_snapshots:
            oldest = next((other for other in self._snapshots if not key.startswith(other)), None)
            if oldest is None:
                return False
            self._drop(oldest)
        return True

    def _free_pages(self, wanted: int, spared: list[Key]) -> bool:
        for key in list(self._snapshots):
            if self.pool.num_available < wanted and key not in spared:
                self._drop(key)
        return self.pool.num_available >= wanted

    def _drop(self, key: Key) -> None:
        snapshot = self._snapshots.pop(key)
        self.pool.release(snapshot.pages)
        self._free.append(snapshot.slot)
