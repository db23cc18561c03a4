"""Sets of strings: writing one as a terminal, testing a member, and finishing a started one."""

import heapq
import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from operator import xor

from batchgen.grammar.limits import MAX_PATTERN_STEPS, MAX_SHORTEST
from batchgen.grammar.regex import charsets
from batchgen.grammar.regex.patterns import Chars, Concat, Either, Regex, Repeat

_MAX_STEPS = 5_000  # beyond one for each character that is needed
_MAX_THREADS = 30_000
_ESCAPED = charsets.union([(0, 0x1F), *charsets.of('"\\\x7f')])
# llguidance takes whole slices of the vocabulary at once when it finds this class in a terminal.
_JSON_CHARACTER = (
    r'([^"\\\x00-\x1F\x7F]|\\(["\\\/bfnrt]|u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}))'
)

# What is left to match: a linked list of expressions, each with the repetitions already made.
_Rest = tuple[Regex, int, "_Rest"] | None
_State = frozenset[_Rest]
Progress = tuple[_State, ...]  # through each of a set's expressions
_Lengths = dict[Regex, list[int]]  # the fewest characters of an expression, from each of its parts on


class TooIntricate(Exception):
    """The search for a member gave up, so the set may or may not be empty."""


class WorkLimit:
    """The steps that some work may still take. They count towards those of the work that it is `within`."""

    def __init__(self, steps: int = MAX_PATTERN_STEPS, within: "WorkLimit | None" = None) -> None:
        self.left = steps
        self._within = within

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self._within:
            self._within.spend(steps)
        if self.left < 0:
            raise TooIntricate


@dataclass(frozen=True)
class Strings:
    required: tuple[Regex, ...] = ()
    forbidden: tuple[Regex, ...] = ()
    min_length: int = 0
    max_length: int | None = None
    _shortest: list[str | None] = field(default_factory=list, init=False, compare=False)  # once it is found

    @property
    def has_pattern(self) -> bool:
        """Whether more than a member's length matters."""
        return bool(self.required or self.forbidden)

    def __contains__(self, text: str) -> bool:
        return self.holds(text, WorkLimit())

    def holds(self, text: str, effort: WorkLimit) -> bool:
        fits = self.max_length is None or len(text) <= self.max_length
        return fits and len(text) >= self.min_length and self.accepts(self._states_after(text, effort))

    def complete(self, prefix: str = "", effort: WorkLimit | None = None) -> str | None:
        """The shortest member that starts with `prefix`."""
        if not self.required and not self.forbidden:
            text = prefix.ljust(self.min_length, "a")
            return text if text in self else None
        if prefix:
            return self._search(prefix, WorkLimit(within=effort))
        if not self._shortest:
            self._shortest.append(self._search("", WorkLimit(within=effort)))
        return self._shortest[0]

    def _search(self, prefix: str, effort: WorkLimit) -> str | None:
        """A* over the expressions' derivatives."""
        if self.max_length is not None and len(prefix) > self.max_length:
            return None
        lengths: _Lengths = {}
        written = [(0, prefix)]  # each text that is tried, as an earlier one's place and what it adds
        queue = [(0, -len(prefix), 0, self._states_after(prefix, effort))]
        seen: dict[tuple[tuple[_State, ...], int], int] = {}
        needed = max([self.min_length, *(_fewest(regex, 0, lengths) for regex in self.required)])
        for _ in range(_MAX_STEPS + needed if needed <= MAX_SHORTEST else 0):
            if not queue:
                return None
            _, depth, place, states = heapq.heappop(queue)
            if -depth >= self.min_length and self.accepts(states):
                ending = []
                while place:
                    place, character = written[place]
                    ending.append(character)
                return prefix + "".join(reversed(ending))
            length = 1 - depth
            classes = frozenset(_classes(states))
            effort.spend(10 + sum(len(each.ranges) for each in classes) // 64)
            for character in _distinct_characters(classes):
                after = tuple(_step(state, character, effort) for state in states)
                key = (after, min(length, self.min_length))
                if not all(after[: len(self.required)]) or seen.get(key, length + 1) <= length:
                    continue
                seen[key] = length
                needs = (min(_fewest_left(r, lengths) for r in s) for s in after[: len(self.required)])
                total = max(self.min_length, length + max(needs, default=0))
                if self.max_length is None or total <= self.max_length:
                    heapq.heappush(queue, (total, -length, len(written), after))
                    written.append((place, character))
        raise TooIntricate

    def terminal(self, *, as_json: bool) -> str:
        """A Lark terminal for the members as they are, or as JSON strings."""
        quote = '"' * as_json
        parts = [f"/{quote}{_write(regex, as_json)}{quote}/" for regex in self.required]
        if not parts or self.min_length or self.max_length is not None:
            character = _write(Chars(charsets.ANY), as_json)
            # A pattern sees each character in one spelling. Without one, `é` may also be an escape.
            if as_json and not self.required and not self.forbidden:
                character = _JSON_CHARACTER
            parts.append(f"/{quote}{character}{_times(self.min_length, self.max_length)}{quote}/")
        parts += [f"~/{quote}{_write(regex, as_json)}{quote}/" for regex in self.forbidden]
        return " & ".join(parts)

    def longest(self) -> int | None:
        known = [_most(regex) for regex in self.required] + [self.max_length]
        return min((length for length in known if length is not None), default=None)

    def start(self) -> Progress:
        return self._states_after("")

    def follow(self, progress: Progress, text: str, effort: WorkLimit) -> Progress | None:
        """None when a required expression cannot go on with `text`."""
        for character in text:
            progress = tuple(_step(state, character, effort) for state in progress)
        return progress if all(progress[: len(self.required)]) else None

    def _states_after(self, text: str, effort: WorkLimit | None = None) -> tuple[_State, ...]:
        states = tuple(_settle([(regex, 0, None)], effort) for regex in (*self.required, *self.forbidden))
        for character in text if states else "":
            states = tuple(_step(state, character, effort) for state in states)
        return states

    def accepts(self, states: tuple[_State, ...]) -> bool:
        return all((None in state) == (index < len(self.required)) for index, state in enumerate(states))


def one_of(texts: Iterable[str]) -> Regex:
    return Either(tuple(Concat(tuple(Chars(charsets.of(c)) for c in text)) for text in texts))


def _settle(rests: Iterable[_Rest], effort: WorkLimit | None, tried: int = 0) -> _State:
    """Expand until each rest is finished (None) or begins with a set of characters."""
    stack, seen, settled = list(rests), set(), set[_Rest]()
    while stack:
        if (rest := stack.pop()) in seen:
            continue
        seen.add(rest)
        if rest is None or isinstance(rest[0], Chars):
            settled.add(rest)
            continue
        regex, made, tail = rest
        if isinstance(regex, Either):
            stack += [(option, 0, tail) for option in regex.options]
        elif isinstance(regex, Concat):
            stack.append((regex.parts[made], 0, (regex, made + 1, tail)) if made < len(regex.parts) else tail)
        elif isinstance(regex, Repeat):
            if made >= regex.low:
                stack.append(tail)
            if regex.high is None:
                stack.append((regex.body, 0, (regex, min(made + 1, regex.low), tail)))
            elif made < regex.high:
                stack.append((regex.body, 0, (regex, made + 1, tail)))
        if len(seen) > _MAX_THREADS:
            raise TooIntricate
    if effort:
        effort.spend(2 + len(seen) + tried // 3)
    return frozenset(settled)


def _classes(states: Iterable[_State]) -> Iterator[Chars]:
    return (rest[0] for state in states for rest in state if rest and isinstance(rest[0], Chars))


def _step(state: _State, character: str, effort: WorkLimit | None = None) -> _State:
    code = ord(character)
    rests = (
        rest[2]
        for rest in state
        if rest and isinstance(rest[0], Chars) and charsets.contains(rest[0].ranges, code)
    )
    return _settle(rests, effort, len(state))


@lru_cache(maxsize=1024)
def _distinct_characters(classes: frozenset[Chars]) -> Iterable[str]:
    """One character for each way in which these classes can match."""
    toggles = {0: 0, 0xE000: 0}  # one bit for each class that begins or ends at a code point
    for index, ranges in enumerate({each.ranges for each in classes}):
        for edge in (edge for low, high in ranges for edge in (low, high + 1)):
            toggles[edge] = toggles.get(edge, 0) ^ 1 << index
    edges = sorted(toggles)
    members = list(accumulate((toggles[edge] for edge in edges), xor))
    moves: dict[int, str] = {}
    for code in (*map(ord, charsets.PLAIN), *sorted(edges, key=lambda edge: (edge < 0xA1, edge))):
        if charsets.contains(charsets.ANY, code):
            moves.setdefault(members[bisect_right(edges, code) - 1], chr(code))
    return moves.values()


def _fewest_left(rest: _Rest, known: _Lengths) -> int:
    total = 0
    while rest:
        regex, made, rest = rest
        total += _fewest(regex, made, known)
    return total


def _fewest(regex: Regex, made: int, known: _Lengths) -> int:
    if isinstance(regex, Chars):
        return 1
    if isinstance(regex, Repeat):
        return max(0, regex.low - made) * _fewest(regex.body, 0, known)
    if regex not in known:
        parts = regex.parts if isinstance(regex, Concat) else regex.options
        lengths = [_fewest(part, 0, known) for part in reversed(parts)]
        known[regex] = [0, *accumulate(lengths)][::-1] if isinstance(regex, Concat) else [min(lengths)]
    return known[regex][made]


def _most(regex: Regex) -> int | None:
    if isinstance(regex, Chars):
        return 1
    if isinstance(regex, Repeat):
        body = _most(regex.body)
        return None if body is None or regex.high is None else body * regex.high
    lengths = [_most(part) for part in (regex.parts if isinstance(regex, Concat) else regex.options)]
    known = [length for length in lengths if length is not None]
    if len(known) < len(lengths):
        return None
    return sum(known) if isinstance(regex, Concat) else max(known)


def _write(regex: Regex, as_json: bool) -> str:
    if isinstance(regex, Concat):
        return "".join(_write(part, as_json) for part in regex.parts) or "(?:)"
    if isinstance(regex, Either):
        return "(" + "|".join(_write(option, as_json) for option in regex.options) + ")"
    if isinstance(regex, Repeat):
        return f"({_write(regex.body, as_json)}){_times(regex.low, regex.high)}"
    escaped = charsets.subtract(regex.ranges, charsets.complement(_ESCAPED)) if as_json else ()
    if not escaped:
        return _write_class(regex.ranges)
    spellings = (json.dumps(chr(code))[1:-1] for low, high in escaped for code in range(low, high + 1))
    options = [spelling.replace("\\", r"\\").replace("\x7f", r"\\u007f") for spelling in spellings]
    if plain := charsets.subtract(regex.ranges, _ESCAPED):
        options.insert(0, _write_class(plain))
    return "(" + "|".join(options) + ")"


def _write_class(ranges: charsets.Ranges) -> str:
    def code(point: int) -> str:
        return chr(point) if point < 128 and chr(point).isalnum() else rf"\x{{{point:x}}}"

    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return code(ranges[0][0])
    members = "".join(code(low) if low == high else f"{code(low)}-{code(high)}" for low, high in ranges)
    return f"[{members}]" if members else r"[^\s\S]"


def _times(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"
