"""Sets of strings: writing one as a terminal, testing a member, and finishing a started one."""

import heapq
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

from batchgen.grammar.limits import MAX_SHORTEST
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


class TooIntricate(Exception):
    """The search for a member gave up, so the set may or may not be empty."""


@dataclass(frozen=True)
class Strings:
    required: tuple[Regex, ...] = ()
    forbidden: tuple[Regex, ...] = ()
    min_length: int = 0
    max_length: int | None = None

    def __contains__(self, text: str) -> bool:
        fits = self.max_length is None or len(text) <= self.max_length
        return fits and len(text) >= self.min_length and self._accepts(self._states_after(text))

    def complete(self, prefix: str = "") -> str | None:
        """The shortest member that starts with `prefix`, by A* over the expressions' derivatives."""
        if not self.required and not self.forbidden:
            text = prefix.ljust(self.min_length, "a")
            return text if text in self else None
        order = count()
        lengths: dict[Regex, int] = {}
        queue = [(0, 0, 0, prefix, self._states_after(prefix))]
        seen: dict[tuple[tuple[_State, ...], int], int] = {}
        needed = max([self.min_length, *(_fewest(regex, 0, lengths) for regex in self.required)])
        for _ in range(_MAX_STEPS + needed if needed <= MAX_SHORTEST else 0):
            if not queue:
                return None
            *_, text, states = heapq.heappop(queue)
            if len(text) >= self.min_length and self._accepts(states):
                return text
            length = len(text) + 1
            for character in _distinct_characters(frozenset(_classes(states))):
                after = tuple(_step(state, character) for state in states)
                key = (after, min(length, self.min_length))
                if not all(after[: len(self.required)]) or seen.get(key, length + 1) <= length:
                    continue
                seen[key] = length
                needs = (min(_fewest_left(r, lengths) for r in s) for s in after[: len(self.required)])
                total = max(self.min_length, length + max(needs, default=0))
                if self.max_length is None or total <= self.max_length:
                    heapq.heappush(queue, (total, -length, next(order), text + character, after))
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

    def _states_after(self, text: str) -> tuple[_State, ...]:
        states = tuple(_settle([(regex, 0, None)]) for regex in (*self.required, *self.forbidden))
        for character in text if states else "":
            states = tuple(_step(state, character) for state in states)
        return states

    def _accepts(self, states: tuple[_State, ...]) -> bool:
        return all((None in state) == (index < len(self.required)) for index, state in enumerate(states))


def one_of(texts: Iterable[str]) -> Regex:
    return Either(tuple(Concat(tuple(Chars(charsets.of(c)) for c in text)) for text in texts))


def _settle(rests: Iterable[_Rest]) -> _State:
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
    return frozenset(settled)


def _classes(states: Iterable[_State]) -> Iterator[Chars]:
    return (rest[0] for state in states for rest in state if rest and isinstance(rest[0], Chars))


def _step(state: _State, character: str) -> _State:
    code = ord(character)
    return _settle(
        rest[2]
        for rest in state
        if rest and isinstance(rest[0], Chars) and charsets.contains(rest[0].ranges, code)
    )


@lru_cache(maxsize=1024)
def _distinct_characters(classes: frozenset[Chars]) -> Iterable[str]:
    """One character for each way in which these classes can match."""
    sets = list({each.ranges for each in classes})
    edges = {edge for ranges in sets for low, high in ranges for edge in (low, high + 1)} | {0, 0xE000}
    moves: dict[tuple[bool, ...], str] = {}
    for code in (*map(ord, charsets.PLAIN), *sorted(edges, key=lambda edge: (edge < 0xA1, edge))):
        if charsets.contains(charsets.ANY, code):
            moves.setdefault(tuple(charsets.contains(ranges, code) for ranges in sets), chr(code))
    return moves.values()


def _fewest_left(rest: _Rest, known: dict[Regex, int]) -> int:
    total = 0
    while rest:
        regex, made, rest = rest
        total += _fewest(regex, made, known)
    return total


def _fewest(regex: Regex, made: int, known: dict[Regex, int]) -> int:
    if not made and regex in known:
        return known[regex]
    if isinstance(regex, Chars):
        return 1
    if isinstance(regex, Concat):
        fewest = sum(_fewest(part, 0, known) for part in regex.parts[made:])
    elif isinstance(regex, Either):
        fewest = min(_fewest(option, 0, known) for option in regex.options)
    else:
        fewest = max(0, regex.low - made) * _fewest(regex.body, 0, known)
    return fewest if made else known.setdefault(regex, fewest)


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
