"""Regular expressions as trees, which can be written as a grammar and searched for a short match."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import groupby
from typing import Any

import regex

from batchgen.grammar.limits import MAX_PATTERN, MAX_PATTERN_PARTS, MAX_PATTERN_STEPS, MAX_SHORTEST
from batchgen.grammar.regex import charsets
from batchgen.grammar.regex.charsets import Ranges
from batchgen.grammar.regex.spelling import Dialect, as_python, check_ranges, for_regex_module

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
    cost: int  # of reading it, in steps


def parse_pattern(
    source: str, *, search: bool, dialect: Dialect = "javascript", for_key: bool = False
) -> Pattern:
    r"""Raises ValueError. With `search` the match may be anywhere, as in JSON Schema.

    In JavaScript's dialect `\w` and its kin hold only what Python agrees on, since either may read the
    answer. In Python's, `\d` holds only 0 to 9, since nobody who writes it wants Oriya digits.

    The keys of stored answers hash a grammar, and `for_key` gives the reading that they are made from. It
    allows fewer texts than the pattern does, and must never change.
    """
    if len(source) > MAX_PATTERN:
        raise ValueError(f"it is longer than the limit of {MAX_PATTERN:,} characters")
    try:
        tree = _parse(python := as_python(source, dialect, joins_surrogates=not for_key))
        translator = _Translator(tree.state.flags, dialect, for_key)
        required, forbidden = list[Regex](), list[Regex]()
        items = list(tree)
        anchored = bool(items) and _is_anchor(items[0], "AT_BEGINNING")
        items = items[anchored:]
        while (anchored or not search) and items and _is_lookahead(items[0]):
            operation, (_, body) = items.pop(0)
            omitted = translator.omitted
            ahead = translator.concat(list(body), left=False, right=True)
            if operation.name == "ASSERT":
                required.append(ahead)
            elif translator.omitted == omitted or for_key:  # or it would forbid too much
                forbidden.append(ahead)
        main = translator.concat(items, left=search and not anchored, right=search)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(getattr(error, "msg", "it is too large")) from error
    cost = 50 + len(python) + translator.steps
    return Pattern(source, (main, *required), tuple(forbidden), not translator.omitted, cost)


def backtracking(source: str) -> regex.Pattern[str] | None:
    """A Python pattern for an engine that, unlike `re`, can be given a timeout. None if it is too large."""
    python = as_python(source, "python")
    if _unrolled(_parse(python)) > MAX_PATTERN_PARTS:
        return None
    try:
        return regex.compile(for_regex_module(python), regex.VERSION0)
    except (regex.error, RecursionError) as error:
        raise ValueError(getattr(error, "msg", "it is too large")) from error


def _parse(python: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `[[` and `--` in a class are ordinary characters
        return _parser.parse(python)


def _unrolled(tree: Any) -> int:
    """The size of a parser's tree, with each repeat written as often as it is required.

    The `regex` module prepares a run of plain characters in cubic time, which its timeout does not cover.
    """
    size, stack = 0, [(tree, 1)]
    while stack:
        part, times = stack.pop()
        if isinstance(part, tuple) and len(part) == 2 and getattr(part[0], "name", "").endswith("_REPEAT"):
            stack.append((part[1][2], times * max(1, part[1][0])))
        elif isinstance(part, tuple | list | _parser.SubPattern):
            size += times * isinstance(part, tuple)
            stack += [(inner, times) for inner in part]
        if isinstance(part, _parser.SubPattern):
            runs = groupby(part, key=lambda item: item[0].name == "LITERAL")
            size += sum(len(list(run)) ** 3 // 1_000 for is_plain, run in runs if is_plain)
    return size


def _is_anchor(item: Any, name: str) -> bool:
    return bool(item[0].name == "AT" and item[1].name.startswith(name))


def _is_lookahead(item: Any) -> bool:
    return bool(item[0].name in ("ASSERT", "ASSERT_NOT") and item[1][0] > 0)


class _Translator:
    """`left` and `right` say whether any text may come before or after; None when not at that edge."""

    def __init__(self, flags: int, dialect: Dialect, for_key: bool) -> None:
        self.omitted = 0  # assertions and the like, which no tree expresses
        self.steps = 0
        self._flags = flags
        self._dialect = "javascript" if for_key and dialect == "rust" else dialect
        self._for_key = for_key
        self._ranges = self._parts = 0
        self._groups: dict[int, tuple[Regex, int]] = {}  # each with its count of parts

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
        self._count(1)
        if operation == "BRANCH":
            _check_length(max(option.getwidth()[0] for option in argument[1]))
            return Either(tuple(self.concat(list(option), left, right) for option in argument[1]))
        if operation == "SUBPATTERN":
            number, added, removed, body = argument
            outer, self._flags = self._flags, (self._flags | added) & ~removed
            parts = self._parts
            group = self.concat(list(body), left, right)
            self._groups[number] = group, self._parts - parts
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
            ends = "\n\r\u2028\u2029" if self._dialect == "javascript" or self._for_key else "\n"
            return self._chars([] if self._flags & re.S else charsets.of(ends), negated=True)
        if operation == "IN":
            return self._class(argument)
        self.omitted += operation not in ("MAX_REPEAT", "MIN_REPEAT")
        if operation.endswith("_REPEAT"):
            low, high, body = argument
            _check_length(max(low, 1) * body.getwidth()[0])
            return Repeat(self.concat(list(body)), low, None if high == _parser.MAXREPEAT else high)
        if operation == "ATOMIC_GROUP":
            return self.concat(list(argument))
        if operation == "GROUPREF":
            group, parts = self._groups.get(argument, (ANYTHING, 0))
            self._count(parts)
            return group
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
                found = self._shorthand(letter, excluded=inverse != negated)
                ranges += charsets.complement(found) if inverse else found
        names = {str(argument) for _, argument in members}
        for name in ("SPACE",) if self._for_key else ("SPACE", "WORD", "DIGIT"):
            if not negated and {f"CATEGORY_{name}", f"CATEGORY_NOT_{name}"} <= names:
                return Chars(charsets.ANY)
        return self._chars(ranges, negated=negated)

    def _shorthand(self, letter: str, *, excluded: bool) -> Ranges:
        """Where readers differ, what is `excluded` is taken widely and what is allowed narrowly."""
        if self._dialect == "rust":
            return charsets.matching("\\" + letter)
        is_python = self._dialect == "python"
        wide = "sw" if is_python else "" if self._for_key else "s"
        is_wide = not self._flags & re.ASCII and (excluded or letter in wide)
        found = charsets.python_shorthand(letter, unicode=is_wide)
        if letter != "s" or not is_wide or (is_python and not self._for_key):
            return found
        if excluded or is_python:
            return charsets.union([*found, *charsets.of("\ufeff")])
        return charsets.subtract(found, charsets.of("\x1c\x1d\x1e\x1f\x85"))

    def _chars(self, ranges: Sequence[tuple[int, int]], *, negated: bool) -> Regex:
        self._ranges += len(ranges)
        check_ranges(self._ranges)
        self._count(len(ranges))
        merged = charsets.union(ranges)
        self.steps += 8 + len(ranges)
        if self._flags & re.I:
            self.steps += min(1_500, sum(high - low for low, high in merged))
            if self.steps > MAX_PATTERN_STEPS:
                raise ValueError(f"reading it passes the limit of {MAX_PATTERN_STEPS:,} steps")
            merged = charsets.either_case(merged, 0x52F) if self._for_key else charsets.either_case(merged)
        outside = charsets.complement(merged)
        return Chars(outside if negated else charsets.complement(outside))

    def _count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > MAX_PATTERN_PARTS:
            raise ValueError(f"its back-references pass the limit of {MAX_PATTERN_PARTS:,} parts")


def _check_length(shortest: int) -> None:
    """llguidance writes out all that a pattern forces, however long."""
    if shortest > MAX_SHORTEST:
        raise ValueError(f"a part's shortest match is longer than the limit of {MAX_SHORTEST:,} characters")
