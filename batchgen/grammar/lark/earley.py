"""Earley's parser over the characters of a grammar's tree: tests a text, and finds the shortest ending."""

import heapq
from collections.abc import Sequence
from itertools import count

from batchgen.grammar.limits import MAX_SHORTEST
from batchgen.grammar.regex import charsets
from batchgen.grammar.regex.patterns import Chars, Concat, Regex, Repeat
from batchgen.grammar.schema.strings import WorkLimit

_NEVER = 1 << 60  # the length of what has no text; longer ones are cut to just below it
# A part of the tree, the count of its own parts that are matched, and where in the text it began.
_Item = tuple[Regex, int, int]
_Row = dict[Regex, list[_Item]]  # at one place in the text, the items that wait for each part


class Parser:
    """`accepts` and `ending` raise TooIntricate when a text has too many readings for their `effort`."""

    def __init__(self, start: Regex) -> None:
        self._start = Concat((start,))
        self._lengths: dict[Regex, int] = {}
        self._choices: dict[Regex, Regex] = {}
        self._measure()

    @property
    def has_overlong_part(self) -> bool:
        return any(MAX_SHORTEST < length < _NEVER for length in self._lengths.values())

    def accepts(self, text: str, effort: WorkLimit) -> bool:
        _, items = self._parse(text, effort)
        return (self._start, 1, 0) in items

    def ending(self, prefix: str, effort: WorkLimit) -> str | None:
        """By Dijkstra's search, outwards from the parts that are open at the end of `prefix`."""
        rows, items = self._parse(prefix, effort)
        order, finished = count(), set[tuple[Regex, int]]()
        paths: list[tuple[int, _Item]] = []  # each step's item, after the place of the step before
        queue: list[tuple[int, int]] = []

        def offer(length: int, before: int, item: _Item) -> None:
            rest = self._rest(item)
            effort.spend(2 + len(rest) // 8)
            length += sum(self._lengths.get(part, _NEVER) * times for part, times in rest)
            if length <= MAX_SHORTEST:
                paths.append((before, item))
                heapq.heappush(queue, (length, next(order)))

        for item in items:
            if item[2] < len(prefix) or item[0] is self._start:  # the others are parts of these
                offer(0, -1, item)
        while queue:
            length, place = heapq.heappop(queue)
            node, _, origin = paths[place][1]
            if node is self._start:
                pieces = []
                while place >= 0:
                    place, item = paths[place]
                    pieces.append("".join(self.shortest(part) * times for part, times in self._rest(item)))
                return "".join(reversed(pieces))
            if (node, origin) not in finished:
                finished.add((node, origin))
                for item in rows[origin][node]:
                    offer(length, place, _advanced(item))
        return None

    def shortest(self, node: Regex) -> str:
        """Empty also for a part that has no text."""
        characters, stack = [], [node]
        while stack:
            if not 0 < self._lengths.get(node := stack.pop(), 0) <= MAX_SHORTEST:
                continue
            if isinstance(node, Chars):
                characters.append(charsets.plainest(node.ranges))
            elif isinstance(node, Repeat):
                stack += [node.body] * node.low
            else:
                stack += reversed(node.parts) if isinstance(node, Concat) else [self._choices[node]]
        return "".join(characters)

    def _rest(self, item: _Item) -> Sequence[tuple[Regex, int]]:
        """The parts that an item still needs, and how often."""
        node, made, _ = item
        if isinstance(node, Concat):
            return [(part, 1) for part in node.parts[made:]]
        if isinstance(node, Repeat):
            return [(node.body, node.low - made)] if made < node.low and self._lengths.get(node) != 0 else []
        return [] if made else [(node, 1)]

    def _parse(self, text: str, effort: WorkLimit) -> tuple[list[_Row], dict[_Item, None]]:
        rows: list[_Row] = []
        agenda: list[_Item] = [(self._start, 0, 0)]
        for position in range(len(text) + 1):
            row: _Row = {}
            rows.append(row)
            items: dict[_Item, None] = {}
            code, scanned = ord(text[position]) if position < len(text) else -1, []
            for item in agenda:  # which grows
                if item in items:
                    continue
                items[item] = None
                node, made, origin = item
                if len(agenda) > effort.left:
                    break
                if origin < position and self._is_whole(node, made):
                    agenda += map(_advanced, rows[origin].get(node, ()))
                for part in _awaited(node, made):
                    if isinstance(part, Chars):
                        if charsets.contains(part.ranges, code):
                            scanned.append(_advanced(item))
                        continue
                    if part not in row:
                        agenda.append((part, 0, position))
                    row.setdefault(part, []).append(item)
                    if self._lengths.get(part) == 0 and not isinstance(node, Repeat):
                        agenda.append(_advanced(item))
            effort.spend(len(agenda))
            agenda = scanned
        return rows, items

    def _is_whole(self, node: Regex, made: int) -> bool:
        if isinstance(node, Repeat):
            return made >= node.low or self._lengths.get(node) == 0
        return made == (len(node.parts) if isinstance(node, Concat) else 1)

    def _measure(self) -> None:
        """The length of each part's shortest text, by Knuth's form of Dijkstra's search."""
        nodes: list[Regex] = [self._start]
        parents: dict[Regex, list[Regex]] = {self._start: []}
        for node in nodes:
            for part in dict.fromkeys(parts_of(node)):
                if part not in parents:
                    nodes.append(part)
                parents.setdefault(part, []).append(node)
        missing: dict[Regex, int] = {n: len(set(n.parts)) for n in nodes if isinstance(n, Concat)}
        queue: list[tuple[int, int, Regex]] = []
        order = count()
        for node in nodes:
            if missing.get(node) == 0 or (isinstance(node, Repeat) and not node.low):
                heapq.heappush(queue, (0, next(order), node))
            elif isinstance(node, Chars) and node.ranges:
                heapq.heappush(queue, (1, next(order), node))
        while queue:
            length, _, node = heapq.heappop(queue)
            if node in self._lengths:
                continue
            self._lengths[node] = length
            for parent in parents[node]:
                if isinstance(parent, Concat):
                    missing[parent] -= 1
                    if missing[parent]:
                        continue
                    total = sum(self._lengths[part] for part in parent.parts)
                else:
                    total = length * parent.low if isinstance(parent, Repeat) else length
                    self._choices.setdefault(parent, node)
                heapq.heappush(queue, (min(total, _NEVER - 1), next(order), parent))


def parts_of(node: Regex) -> Sequence[Regex]:
    if isinstance(node, Chars):
        return ()
    if isinstance(node, Repeat):
        return (node.body,)
    return node.parts if isinstance(node, Concat) else node.options


def _awaited(node: Regex, made: int) -> Sequence[Regex]:
    if isinstance(node, Concat):
        return node.parts[made : made + 1]
    if isinstance(node, Repeat):
        return (node.body,) if made != node.high else ()
    return () if made else parts_of(node)


def _advanced(item: _Item) -> _Item:
    node, made, origin = item
    is_enough = isinstance(node, Repeat) and node.high is None and made >= node.low
    return node, made + (not is_enough), origin
