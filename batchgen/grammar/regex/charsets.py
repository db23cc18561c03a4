"""Sets of characters, as sorted ranges of code points."""

import re
import string
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import regex

Ranges = tuple[tuple[int, int], ...]

_LAST = 0x10FFFF
_LAST_ASSIGNED = 0x323AF
ANY: Ranges = ((0, 0xD7FF), (0xE000, _LAST))  # half a surrogate pair is no character
# When a filler has a choice, it takes the earliest of these.
PLAIN = string.ascii_lowercase + string.digits + string.ascii_uppercase + "-_. " + string.punctuation


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in union([*ranges, (0xD800, 0xDFFF), (_LAST + 1, _LAST + 1)]):
        if start < low:
            gaps.append((start, low - 1))
        start = high + 1
    return tuple(gaps)


def subtract(ranges: Ranges, other: Ranges) -> Ranges:
    return complement([*complement(ranges), *other])


def contains(ranges: Ranges, code: int) -> bool:
    index = bisect_right(ranges, (code, _LAST + 1))
    return index > 0 and code <= ranges[index - 1][1]


def of(characters: str) -> Ranges:
    return union((ord(character), ord(character)) for character in characters)


def plainest(ranges: Ranges) -> str:
    """The member that a filler takes: a plain one, or else one that prints."""
    codes = (*map(ord, PLAIN), 10, *(max(low, 0xA1) for low, _ in ranges), ranges[0][0])
    return chr(next(code for code in codes if contains(ranges, code)))


@cache
def python_shorthand(letter: str, *, unicode: bool = True) -> Ranges:
    r"""`\d`, `\w` or `\s`, as the `re` module reads it."""
    return _runs(re.compile(rf"\{letter}+", re.UNICODE if unicode else re.ASCII))


@lru_cache(maxsize=256)
def matching(expression: str) -> Ranges:
    """The members of a class in Unicode's standard syntax, which Rust follows. Empty if invalid."""
    try:
        return _runs(regex.compile(f"(?:{expression})+", regex.VERSION1))
    except (regex.error, RecursionError):
        return ()


@lru_cache(maxsize=256)
def category(name: str) -> Ranges:
    """A Unicode general category such as `L` or `Lu`. Empty when there is none of that name."""
    name = {"Letter": "L", "Alphabetic": "L", "Number": "N", "Punctuation": "P"}.get(name, name)
    return union(pair for each, ranges in _categories().items() if each.startswith(name) for pair in ranges)


def either_case(ranges: Ranges, last: int = _LAST) -> Ranges:
    """With the other case of each member up to `last`."""
    codes, others = _cased()
    spans = (slice(bisect_left(codes, low), bisect_right(codes, min(high, last))) for low, high in ranges)
    return union([*ranges, *((code, code) for span in spans for code in others[span])])


@cache
def _every_character() -> str:
    return np.arange(_LAST + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _runs(pattern: Any) -> Ranges:
    return tuple((match.start(), match.end() - 1) for match in pattern.finditer(_every_character()))


@cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    low = 0
    for name, run in groupby(map(unicodedata.category, _every_character()[: _LAST_ASSIGNED + 1])):
        found.setdefault(name, []).append((low, (low := low + len(list(run))) - 1))
    return found


@cache
def _cased() -> tuple[list[int], list[int]]:
    """The characters that have one other in the other case, and those others."""
    pairs = ((each, each.swapcase()) for each in _every_character()[:0x20000])
    cased = {ord(each): ord(other) for each, other in pairs if len(other) == 1 and other != each}
    return list(cased), list(cased.values())
