"""The one queue of a run: which worker gets which prompts, and what becomes of a dead worker's.

Prompts arrive sorted, so those with a common prefix are neighbours. Each worker works through a range of
neighbours, and routing by prefix needs nothing more. Only the ranges in use are in memory.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from batchgen.answering.answerer import Prompt
from batchgen.cluster.units import Item, cheapest_cut, far_end, measure, unit_length

WINDOW_ROWS = 100_000  # in all the ranges together
WINDOW_CHARACTERS = 64 << 20
TRIAL_PARTS = 16
UNEVEN = 1.04  # the ratio of two workers' loads from which rows are moved


@dataclass
class _Share:
    ahead: list[Item] = field(default_factory=list)  # its range
    held: dict[bytes, Item] = field(default_factory=dict)  # handed over, and not yet answered
    cost: int = 0  # of both
    on_trial: bool = False

    def extend(self, items: Sequence[Item]) -> None:
        self.ahead += items
        self.cost += sum(item.cost for item in items)

    def remove(self, start: int, stop: int | None = None) -> list[Item]:
        items = self.ahead[start:stop]
        del self.ahead[start:stop]
        self.cost -= sum(item.cost for item in items)
        return items


class WorkQueue:
    """Workers are numbers. A prompt is answered once, however often it is handed out."""

    def __init__(self, count: int, workers: int) -> None:
        """`count` is how many prompts to expect."""
        self.ended = False  # whether no more prompts are on their way, so that a short range may go out
        self.answered_by: dict[bytes, int] = {}  # the workers of the latest answers
        self._range_rows = max(1, min(-(-count // workers), WINDOW_ROWS // workers))
        self._range_characters = WINDOW_CHARACTERS // workers
        self._unassigned: list[Item] = []
        self._characters = 0  # of those
        self._last_text: str | None = None
        self._orphans: deque[list[Item]] = deque()
        self._trials: deque[list[Item]] = deque()
        self._open: dict[bytes, Item] = {}
        self._shares: dict[int, _Share] = defaultdict(_Share)
        self._free = sys.maxsize  # tokens that all the prompts so far have in common

    @property
    def done(self) -> bool:
        return not self._open

    @property
    def hungry(self) -> bool:
        """Whether the next range is short. It needs an eighth more, to end at the edge of a group."""
        return (
            len(self._unassigned) <= self._range_rows * 9 // 8 and self._characters <= self._range_characters
        )

    def add(self, prompts: Iterable[Prompt]) -> None:
        for prompt in prompts:
            self._open[prompt.key] = item = measure(prompt, self._last_text or "")
            if prompt.attempt and prompt.key in self.answered_by:  # that worker has its prefix
                share = self._shares[self.answered_by[prompt.key]]
                share.ahead.insert(0, item)
                share.cost += item.cost
                continue
            if self._last_text is not None:
                self._free = min(self._free, item.shared)
            self._unassigned.append(item)
            self._characters, self._last_text = self._characters + len(prompt.text), prompt.text

    def held(self, worker: int) -> int:
        return len(self._shares[worker].held)

    def take(self, worker: int, tokens: int) -> list[Item]:
        """The worker's next unit, of about `tokens`. Empty when it should get nothing now."""
        share = self._shares[worker]
        if share.on_trial and share.held:
            return []
        share.on_trial = bool(self._trials) and not share.held
        if share.on_trial:
            unit = self._trials.popleft()
        else:
            if not share.ahead and self._orphans:
                share.extend(self._orphans.popleft())
            elif not share.ahead and (self.ended or not self.hungry):
                share.extend(self._next_range() or self._steal(share))
            if not share.ahead:
                return []
            unit = share.remove(0, unit_length(share.ahead, tokens))
        unit = [item for item in unit if self._open.get(item.prompt.key) is item]
        for item in unit:
            item.holder, share.held[item.prompt.key] = worker, item
            share.cost += item.cost
        return unit or self.take(worker, tokens)

    def finish(self, key: bytes, attempt: int = 0) -> Prompt | None:
        """None when that attempt has been answered before."""
        if (item := self._open.get(key)) is None or item.prompt.attempt != attempt:
            return None
        del self._open[key]
        self._release(item)
        return item.prompt

    def worth_recalling(self, worker: int, waiting: int, taker: int) -> list[bytes]:
        """Of the last `waiting` prompts that a worker holds, those that `taker` would answer sooner."""
        share, other = self._shares[worker], self._shares[taker]
        if share.on_trial or other.on_trial or share.cost < UNEVEN * other.cost:
            return []
        unbegun = list(islice(reversed(share.held.values()), waiting))[::-1]
        return [item.prompt.key for item in self._far_end(unbegun, share, other)]

    def move(self, keys: Iterable[bytes], worker: int, taker: int) -> None:
        held = self._shares[worker].held
        items = [held[key] for key in keys if key in held]
        for item in items:
            self._release(item)
        self._shares[taker].extend(items)

    def relieve(self, taker: int) -> None:
        """Gives `taker` all that the worker furthest behind has left. Whichever answers first counts."""
        others = [worker for worker, share in self._shares.items() if worker != taker and not share.on_trial]
        if others:
            slowest = max(others, key=lambda worker: self._shares[worker].cost)
            self.move(list(self._shares[slowest].held), slowest, taker)
            self._shares[taker].extend(self._shares[slowest].remove(0))

    def lose(self, worker: int) -> Item | None:
        """Takes back a dead worker's prompts, and returns the one that is to blame, once that is certain.

        One crash is most likely the machine's fault. Prompts that were there at two go on trial: in ever
        smaller parts, each on a worker that holds nothing else. One that crashes twice alone is to blame.
        """
        share = self._shares.pop(worker, _Share())
        held = list(share.held.values())
        for item in held:
            item.holder = None
            item.crashes += 1
        if again := [item for item in held if item.crashes == 1] + share.ahead:
            self._orphans.append(again)
        if share.on_trial and len(held) == 1:
            held[0].lone_crashes += 1
            if held[0].lone_crashes > 1:
                return held[0]
        suspects = [item for item in held if item.crashes > 1]
        size = max(1, -(-len(suspects) // TRIAL_PARTS))
        self._trials += (suspects[start : start + size] for start in range(0, len(suspects), size))
        return None

    def _release(self, item: Item) -> None:
        if item.holder is not None:
            share, item.holder = self._shares[item.holder], None
            del share.held[item.prompt.key]
            share.cost -= item.cost

    def _next_range(self) -> list[Item]:
        items = self._unassigned
        high = len(items) if self.hungry else max(1, min(len(items) - 1, self._range_rows * 9 // 8))
        cut = cheapest_cut(items, max(1, high * 7 // 9), high, high * 8 // 9)
        self._unassigned = items[cut:]
        self._characters = sum(len(item.prompt.text) for item in self._unassigned)
        return items[:cut]

    def _steal(self, taker: _Share) -> list[Item]:
        for share in sorted(self._shares.values(), key=lambda share: -share.cost):
            if items := self._far_end(share.ahead, share, taker):
                return share.remove(len(share.ahead) - len(items))
        return []

    def _far_end(self, items: Sequence[Item], owner: _Share, taker: _Share) -> Sequence[Item]:
        """As much as evens the two out."""
        tokens = min((owner.cost - taker.cost) // 2, sum(item.cost for item in items))
        return far_end(items, tokens, self._free) if tokens > 0 else []
