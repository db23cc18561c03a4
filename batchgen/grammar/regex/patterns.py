"""Regular expressions as trees, which can be written as a grammar and searched for a short match."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from batchgen.grammar.limits import MAX_PATTERN, MAX_PATTERN_RANGES
from batchgen.grammar.regex import charsets
from batchgen.grammar.regex.charsets import Ranges

# The standard library's parser has no public name, but its trees have long been stable.
_parser: Any = import_module("re._parser")


@dataclass(frozen=True, eq=False)
class Chars:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Concat:
    parts: tuple["Regex", ...]


@dataclass(frozen=True, eq=False)
class Either:
    options: tuple["Regex", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    body: "Regex"
    low: int
    high: int | None


Regex = Chars | Concat | Either | Repeat
EMPTY = Concat(())
ANYTHING = Repeat(Chars(charsets.ANY), 0, None)


@dataclass(frozen=True, eq=False)
class Pattern:
    """Whole texts that match every one of `required` and none of `forbidden`.

    When it is not `exact`, an assertion or back-reference was left out and more texts match.
    """

    source: str
    required: tuple[Regex, ...]
    forbidden: tuple[Regex, ...]
    exact: bool


def parse_pattern(source: str, *, search: bool, unicode: bool = False) -> Pattern:
    r"""Raises ValueError. With `search` the match may be anywhere, as in JSON Schema.

    Without `unicode`, `\w` and its kin hold only what both JavaScript and Python agree on. `\d` always
    does, since nobody who writes it wants Oriya digits.
    """
    if len(source) > MAX_PATTERN:
        raise ValueError(f"it is longer than the limit of {MAX_PATTERN:,} characters")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `[[` and `--` in a class are ordinary characters
            tree = _parser.parse(_as_python(strict_spelling(source)))
        translator = _Translator(tree.state.flags, unicode)
        required, forbidden = list[Regex](), list[Regex]()
        items = list(tree)
        anchored = bool(items) and _is_anchor(items[0], "AT_BEGINNING")
        items = items[anchored:]
        while (anchored or not search) and items and _is_lookahead(items[0]):
            operation, (_, body) = items.pop(0)
            ahead = translator.concat(list(body), left=False, right=True)
            (required if operation.name == "ASSERT" else forbidden).append(ahead)
        main = translator.concat(items, left=search and not anchored, right=search)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(getattr(error, "msg", "it is too large")) from error
    return Pattern(source, (main, *required), tuple(forbidden), translator.exact)


def strict_spelling(source: str) -> str:
    r"""JavaScript reads the dash in `[\w-.]`, and `\<`, as plain characters. Python or Rust would not."""
    pieces, in_class = [""], False
    for piece in re.findall(r"\\.|.", source, re.S):
        in_class = piece != "]" if in_class else piece == "["
        if in_class and piece == "-" and pieces[-1].lower() in (r"\w", r"\d", r"\s"):
            piece = r"\-"
        pieces.append(piece[1] if piece in (r"\<", r"\>") else piece)
    return "".join(pieces)


def _as_python(source: str) -> str:
    """Respell what JavaScript has and Python lacks."""
    pieces, in_class = list[str](), False
    count = 0
    for piece in re.findall(r"\\[pPu]\{[^}]*\}|\\c[A-Za-z]|\\k<\w+>|\\.|\(\?<(?=\w)|\[\^\]|.", source, re.S):
        if piece[:3] in (r"\p{", r"\P{"):
            if not (ranges := charsets.category(piece[3:-1])):
                raise ValueError(rf"{piece} is not a general category such as \p{{L}}. List the characters")
            ranges = ranges if piece[1] == "p" else charsets.complement(ranges)
            _check_ranges(count := count + len(ranges))
            spelled = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
            piece = spelled if in_class else f"[{spelled}]"
        elif piece.startswith(r"\u{"):
            piece = rf"\U{piece[3:-1]:0>8}"
        elif piece.startswith(r"\c") and len(piece) == 3:
            piece = rf"\x{ord(piece[2]) % 32:02x}"
        elif piece.startswith(r"\k<"):
            piece = f"(?P={piece[3:-1]})"
        elif not in_class:
            in_class = piece == "["
            piece = {"(?<": "(?P<", "[^]": r"[\x00-\U0010ffff]", r"\z": r"\Z"}.get(piece, piece)
        else:
            in_class = not piece.endswith("]") or piece == r"\]"
        pieces.append(piece)
    return "".join(pieces)


def _check_ranges(count: int) -> None:
    if count > MAX_PATTERN_RANGES:
        raise ValueError(f"its classes pass the limit of {MAX_PATTERN_RANGES:,} ranges")


def _is_anchor(item: Any, name: str) -> bool:
    return bool(item[0].name == "AT" and item[1].name.startswith(name))


def _is_lookahead(item: Any) -> bool:
    return bool(item[0].name in ("ASSERT", "ASSERT_NOT") and item[1][0] > 0)


class _Translator:
    """`left` and `right` say whether any text may come before or after; None when not at that edge."""

    def __init__(self, flags: int, unicode: bool) -> None:
        self.exact = True
        self._flags = flags
        self._unicode = unicode and not flags & re.ASCII
        self._ranges = 0
        self._groups: dict[int, Regex] = {}

    def concat(self, items: Sequence[Any], left: bool | None = None, right: bool | None = None) -> Regex:
        while left is not None and items and _is_anchor(items[0], "AT_BEGINNING"):
            items, left = items[1:], False
        while right is not None and items and _is_anchor(items[-1], "AT_END"):
            items, right = items[:-1], False
        if not items:
            return ANYTHING if left or right else EMPTY
        last = len(items) - 1
        parts = [
            self._item(item, left if index == 0 else None, right if index == last else None)
            for index, item in enumerate(items)
        ]
        return parts[0] if len(parts) == 1 else Concat(tuple(parts))

    def _item(self, item: Any, left: bool | None, right: bool | None) -> Regex:
        operation, argument = item[0].name, item[1]
        if operation == "BRANCH":
            return Either(tuple(self.concat(list(option), left, right) for option in argument[1]))
        if operation == "SUBPATTERN":
            number, added, removed, body = argument
            outer, self._flags = self._flags, (self._flags | added) & ~removed
            group = self._groups[number] = self.concat(list(body), left, right)
            self._flags = outer
            return group
        core = self._core(operation, argument)
        return Concat((*[ANYTHING] * bool(left), core, *[ANYTHING] * bool(right))) if left or right else core

    def _core(self, operation: str, argument: Any) -> Regex:
        if operation == "LITERAL":
            return self._chars([(argument, argument)], negated=False)
        if operation == "NOT_LITERAL":
            return self._chars([(argument, argument)], negated=True)
        if operation == "ANY":
            return self._chars([] if self._flags & re.S else charsets.of("\n\r\u2028\u2029"), negated=True)
        if operation == "IN":
            return self._class(argument)
        self.exact &= operation in ("MAX_REPEAT", "MIN_REPEAT")
        if operation.endswith("_REPEAT"):
            low, high, body = argument
            return Repeat(self.concat(list(body)), low, None if high == _parser.MAXREPEAT else high)
        if operation == "ATOMIC_GROUP":
            return self.concat(list(argument))
        if operation == "GROUPREF":
            return self._groups.get(argument, ANYTHING)
        return ANYTHING if operation == "GROUPREF_EXISTS" else EMPTY

    def _class(self, members: Sequence[Any]) -> Regex:
        negated = members[0][0].name == "NEGATE"
        ranges: list[tuple[int, int]] = []
        for operation, argument in members[negated:]:
            if operation.name == "LITERAL":
                ranges.append((argument, argument))
            elif operation.name == "RANGE":
                ranges.append(argument)
            else:
                inverse = "NOT" in argument.name
                letter = argument.name.rpartition("_")[2][0].lower()
                excluded = inverse != negated and not self._flags & re.ASCII
                wide = excluded or (self._unicode and letter != "d")
                found = charsets.shorthand(letter, unicode=wide)
                ranges += charsets.complement(found) if inverse else found
        if not negated and {r"CATEGORY_SPACE", r"CATEGORY_NOT_SPACE"} <= {str(a) for _, a in members}:
            return Chars(charsets.ANY)
        return self._chars(ranges, negated=negated)

    def _chars(self, ranges: Sequence[tuple[int, int]], *, negated: bool) -> Regex:
        self._ranges += len(ranges)
        _check_ranges(self._ranges)
        merged = charsets.union(ranges)
        outside = charsets.complement(charsets.either_case(merged) if self._flags & re.I else merged)
        return Chars(outside if negated else charsets.complement(outside))
